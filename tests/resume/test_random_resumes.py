"""Random workflows that fail or are killed, and are resumed, with a user at work in the repository in between.

What ran and what it saw is read from marks that the nodes leave, not from sandrun's own events. Three things must hold:

- exit 0 means that every check passed on the files that were delivered;
- no plain command that succeeded runs again, unless it says that it may or work before it was lost;
- no agent is paid twice while any of its work remains.
"""

import itertools
import os
import random
import re
import shlex
import signal
from collections import Counter

import pytest

from tests.support.shell_agent import SHELL_AGENT

FILES = "cat /dev/null $(ls *.txt) | cksum | tr ' ' -"
# An agent says whether it finds its own line, and puts that in once, however often it is asked for it.
EDIT = (
    'if cat *.txt | grep -qw -- "$AT"; then mark paid-again $AT; else echo "$AT" >> $FILE; fi; '
    "mark paid $AT; touch $AT.log"
)
CHECK = f"! grep -q broken *.txt; mark passed $NAME $({FILES})"
HARMLESS = {
    "nothing": "true",
    "edit": "echo mine$RANDOM >> tracked.txt",
    "add": "echo mine > mine$RANDOM.txt",
    "commit": "echo mine$RANDOM >> tracked.txt; git add -A; git commit -qm mine",
    "tidy": "git clean -qf '*.log'",
    "reformat": "sed -i 's/^ */  /' tracked.txt",
    "rename": "for file in $(ls n*.txt); do mv $file renamed-$file; done",
    "break": "echo broken > broken.txt",
    "model": "true",
}
LOSSES = {
    "stash": "git stash -qu",
    "revert": "git checkout -q .; git clean -qfd",
    "reset": "git reset -q --hard $(git rev-list --max-parents=0 HEAD); git clean -qfd",
    "pull": """
        git stash -qu; rm -rf $SIDE/other; git clone -q . $SIDE/other
        (cd $SIDE/other; sed -i 1iupstream tracked.txt; git commit -qam upstream); git pull -q $SIDE/other HEAD
    """,
}


class Builder:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = itertools.count()
        self.gates = []
        self.checks = []
        """Those in the checkout. A worktree's are held to what it lands."""
        self.lines = set()
        """Those that the agents are to add, where that is not final."""

    def block(self, depth, places, in_worktree, in_loop):
        """`places` are the values of $AT: one for each item and round around the block."""
        nodes = {}
        for _ in range(self.random.randint(2, 3)):
            name = f"n{next(self.numbers)}"
            if depth < 2 and self.random.random() < (0.6, 0.25)[depth]:
                nodes[name] = self.group(name, depth, places, in_worktree, in_loop)
            else:
                nodes[name] = self.leaf(name, places, in_worktree, in_loop)
        return nodes

    def group(self, name, depth, places, in_worktree, in_loop):
        node, at = {"expect": {"changes": "any"}}, "{{ env.AT }}"
        if self.random.random() < 0.35:
            node["for_each"], at = ["a", "b"], at + "{{ item }}"
            places = [place + item for place in places for item in "ab"]
        if self.random.random() < 0.4:
            node["repeat"], at = {"max": 2, "until": "iteration.number == 2"}, at + "{{ iteration.number }}"
            places, in_loop = [place + number for place in places for number in "12"], True
        if not in_worktree and self.random.random() < 0.45:
            node["worktree"], in_worktree = {"merge": True}, True
        elif "for_each" in node:
            node["max_parallel"] = 1
        if (in_worktree or not in_loop) and self.random.random() < 0.5 + bool(node.get("worktree")):
            node["check"] = self.check(name, in_worktree)
        return {**node, "env": {"AT": at}, "nodes": self.block(depth + 1, places, in_worktree, in_loop)}

    def check(self, name, in_worktree):
        if not in_worktree:
            self.checks.append(name)
        return {
            "run": CHECK.replace("! grep -q broken *.txt;", "if grep -q broken *.txt; then exit 1; fi;"),
            "env": {"NAME": name},
        }

    def leaf(self, name, places, in_worktree, in_loop):
        env = {"AT": f"{name}_{{{{ env.AT }}}}"}
        kinds = {
            "edit": 6,
            "plan": 1,
            "check": 2 * (not in_loop),
            "plain": 1.5,
            "may": 1,
            "commit": 1,
            "gate": 2.5,
            "act": 0.5,
        }
        kind = self.random.choices(list(kinds), list(kinds.values()))[0]
        if kind == "edit":
            if not (in_worktree or in_loop):
                self.lines.update(f"{name}_{place}" for place in places)
            env["FILE"] = f"{env['AT']}.txt" if in_worktree or self.random.random() < 0.3 else "tracked.txt"
            return {"agent": "shell", "prompt": EDIT, "env": env}
        if kind == "plan":
            return {"agent": "shell", "prompt": "mark paid $AT", "permissions": "read-only", "env": env}
        if kind == "check":
            return {"check": self.check(name, in_worktree)}
        if kind == "gate":
            return self.gate(name)
        if kind == "commit":
            return {"run": "mark plain $AT; git add -A; git diff --cached --quiet || git commit -qm $AT", "env": env}
        says = {"act": {"idempotent": False}, "may": {"idempotent": True}, "plain": {}}[kind]
        return {"run": f"mark {kind} $AT", "env": env, **says}

    def gate(self, name):
        """It fails, or kills the run, until it is opened."""
        self.gates.append(name)
        ending = self.random.choice(["false", "false", "kill -KILL $(cat $SIDE/runner); sleep 100"])
        return {"run": f"switch {name} || {{ echo {name} >> $SIDE/closed; {ending}; }}"}

    def workflow(self):
        nodes = self.block(0, [""], in_worktree=False, in_loop=False) | {"ship": self.gate("ship")}
        return {
            "providers": SHELL_AGENT,
            "env": {"AT": ""},
            "max_attempts": 100,
            "check": self.check("workflow", in_worktree=False),
            "nodes": {
                "first": {"agent": "shell", "prompt": EDIT, "env": {"AT": "first", "FILE": "tracked.txt"}},
                **nodes,
            },
        }


def sandrun(repo, *words):
    (repo.side / "closed").write_text("")
    return repo.shell(f"echo $$ > $SIDE/runner; exec sandrun {shlex.join(words)} --keep-going")


def resume(repo, flags, was_changed):
    """Accepts the changes if it is asked to. None if only repeating an act would do."""
    ran = sandrun(repo, "resume", "last", *flags)
    assert was_changed or ran.code != 2, ran.err
    if ran.code == 2 and "--force" not in ran.err.rpartition("To go on all the same:")[2]:
        ran = sandrun(repo, *shlex.split(re.search("To go on all the same: +sandrun (.*)", ran.err)[1]), *flags)
        assert ran.code != 2, ran.err
    return None if ran.code == 2 else ran


@pytest.mark.parametrize("seed", range(int(os.environ.get("SANDRUN_TEST_SEEDS", 24))))
@pytest.mark.slow
def test_exit_0_means_checked_files_and_nothing_is_repeated_or_paid_for_twice(repo, seed):
    builder, done = Builder(seed), []
    repo.write("flow.yaml", builder.workflow())
    actions = [{"nothing": "true"}, HARMLESS, HARMLESS | LOSSES, LOSSES | {"break": HARMLESS["break"]}][seed % 4]
    ran, was_killed = sandrun(repo, "run", "flow.yaml"), False
    while ran and ran.code:
        assert ran.code in (1, -signal.SIGKILL) and "InternalError" not in ran.err and len(done) < 40, ran.err
        was_killed |= ran.code == -signal.SIGKILL
        if closed := (repo.side / "closed").read_text().split():
            repo.flip(closed[0])
            action = builder.random.choice(list(actions))
            repo.shell(f"set -e; {actions[action]}").exits(0)
        elif (repo.dir / "broken.txt").exists() or "broken.txt" in repo.git("log", "--all", "--name-only"):
            assert "check" in ran.err, ran.err
            if not (repo.dir / "broken.txt").exists() or repo.git("ls-files", "broken.txt"):
                return  # A node has committed it, and the run has rightly not passed.
            (repo.dir / "broken.txt").unlink()
            action = "mend"
        else:  # The user's uncommitted file is in the way of a merge.
            assert "MergeError" in ran.err and set(done) - {"nothing"}, ran.err
            return
        done.append(action)
        print(f"{ran.err}\nThe user's action is: {action}")
        ran = resume(repo, ["--model", f"m{len(done)}"] if action == "model" else [], set(done) - {"nothing", "model"})

    counts, has_lost = Counter(repo.marks), not LOSSES.keys().isdisjoint(done)
    repeated = {mark.split()[0] for mark, count in counts.items() if count > 1}
    # A kill may cut off the node of another item, which has then not succeeded.
    if not (was_killed and any("[" in event["path"] for event in repo.events() if event["type"] == "node_acted")):
        assert "act" not in repeated
        assert has_lost or not repeated & {"plain", "paid"}, counts
        assert has_lost or not [mark for mark in counts if mark.startswith("paid-again")]
    if ran:
        files = repo.shell(FILES).out.strip()
        assert not (repo.dir / "broken.txt").exists(), ran.err
        assert {f"passed {name} {files}" for name in builder.checks} <= counts.keys(), ran.err
        assert builder.lines <= set(repo.shell("cat *.txt").out.split()), ran.err

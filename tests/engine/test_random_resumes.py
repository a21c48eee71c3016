"""Random workflows that all fail and are resumed, with a user at work in the repository between the attempts.

What ran and what it saw is read from marks that the nodes leave, not from sandrun's own events.
"""

import itertools
import os
import random
from collections import Counter

import pytest

FILES = "cat /dev/null $(ls *.txt) | cksum | tr ' ' -"
# An agent's line goes in once, however often it is asked for it.
EDIT = 'mark paid $AT; grep -qxs "$AT" $FILE || echo "$AT" >> $FILE'
USER = {
    "nothing": "true",
    "edit": "echo mine$RANDOM >> tracked.txt",
    "add": "echo mine > mine$RANDOM.txt",
    "commit": "echo mine$RANDOM >> tracked.txt; git add -A; git commit -qm mine",
    "stash": "git stash -qu",
    "reset": "git reset -q --hard $(git rev-list --max-parents=0 HEAD)",
    "clean": "git clean -qfd",
    "pull": """
        git stash -qu; rm -rf $SIDE/other; git clone -q . $SIDE/other
        (cd $SIDE/other; sed -i 1iupstream tracked.txt; git commit -qam upstream); git pull -q $SIDE/other HEAD
    """,
    "switch": "git switch -qC elsewhere",
    "variable": "true",
}


class Builder:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = itertools.count()
        self.gates = []
        self.lines = set()
        """Those that the agents are to add."""

    def block(self, depth, places, in_worktree):
        """`places` are the values of $AT: one for each item and round around the block."""
        nodes = {}
        for _ in range(self.random.randint(2, 3)):
            name = f"n{next(self.numbers)}"
            is_group = depth < 2 and self.random.random() < (0.6, 0.25)[depth]
            nodes[name] = self.group(depth, places, in_worktree) if is_group else self.leaf(name, places, in_worktree)
        return nodes

    def group(self, depth, places, in_worktree):
        node, at = {}, "{{ env.AT }}"
        if self.random.random() < 0.35:
            node["for_each"], at = ["a", "b"], at + "{{ item }}"
            places = [place + item for place in places for item in "ab"]
        if self.random.random() < 0.4:
            node["repeat"], at = {"max": 2, "until": "iteration.number == 2"}, at + "{{ iteration.number }}"
            places = [place + number for place in places for number in "12"]
        if not in_worktree and self.random.random() < 0.45:
            node["worktree"], node["expect"], in_worktree = {"merge": True}, {"changes": "any"}, True
        elif "for_each" in node:
            node["max_parallel"] = 1
        return {**node, "env": {"AT": at}, "nodes": self.block(depth + 1, places, in_worktree)}

    def leaf(self, name, places, in_worktree):
        env = {"AT": f"{name}-{{{{ env.AT }}}}"}
        kind = self.random.choices(["edit", "plan", "check", "commit", "gate", "act"], [6, 1, 2, 1, 2, 0.5])[0]
        if kind == "edit":
            self.lines.update(f"{name}-{place}" for place in places)
            env["FILE"] = f"{env['AT']}.txt" if in_worktree or self.random.random() < 0.3 else "tracked.txt"
            return {"agent": "shell", "prompt": EDIT, "env": env}
        if kind == "plan":
            return {"agent": "shell", "prompt": "mark paid $AT", "permissions": "read-only", "env": env}
        if kind == "act":
            return {"run": "mark act $AT", "idempotent": False, "env": env}
        if kind == "gate":
            return self.gate(name)
        commit = "; git add -A; git diff --cached --quiet || git commit -qm $AT"
        return {"run": "mark ran $AT" + commit * (kind == "commit"), "env": env}

    def gate(self, name):
        self.gates.append(name)
        return {"run": f"switch {name}"}

    def workflow(self):
        nodes = {"branch": {"run": "git switch -qc fix"}} if self.random.random() < 0.3 else {}
        has_worktrees = not nodes  # They merge into the branch that the run began on.
        nodes |= self.block(0, [""], in_worktree=not has_worktrees)
        nodes["final"] = {"run": f"mark final $TARGET $({FILES})"}
        if self.random.random() < 0.25:
            nodes["post"] = {"run": "mark act post; git push -qf . HEAD:refs/heads/out"}
        return {
            "providers": {"shell": {"command": ["bash", "-ec", "bash -e; echo done"]}},
            "env": {"AT": ""},
            "max_attempts": 100,
            "nodes": {**nodes, "ship": self.gate("ship")},
        }


def resume(repo, was_changed):
    """Follows a refusal's advice, short of repeating an act. None if only that would do."""
    ran = repo.resume()
    assert was_changed or ran.code != 2, ran.err
    if ran.code == 2 and "switch back" in ran.err:
        repo.shell(ran.err.split("`")[1]).exits(0)
        ran = repo.resume()
    if ran.code == 2 and "has acted already" not in ran.err and "--accept-changes" in ran.err:
        ran = repo.resume("--accept-changes")
    assert ran.code != 2 or "acted already" in ran.err, ran.err
    return None if ran.code == 2 else ran


@pytest.mark.parametrize("seed", range(int(os.environ.get("SANDRUN_TEST_SEEDS", 24))))
@pytest.mark.slow
def test_exit_0_means_checked_files_and_nothing_is_repeated_or_paid_for_twice(repo, seed):
    builder, repo.env["TARGET"] = Builder(seed), "one"
    ran = repo.run(builder.workflow(), "--keep-going").exits(1)
    was_changed = False
    while ran and ran.code:
        if ran.error["type"] == "MergeError":  # The user's uncommitted file is in the way.
            assert was_changed, ran.err
            return
        gate = ran.error["node"].split("[")[0].split("#")[0]
        assert gate in builder.gates and not (repo.side / gate).exists(), ran.err
        repo.flip(gate)
        action = "nothing" if seed % 4 == 0 else builder.random.choice(list(USER))
        print(f"After {gate}, the user's action is: {action}")
        repo.shell(f"set -e; {USER[action]}").exits(0)
        repo.env["TARGET"] += "more" * (action == "variable")
        ran = resume(repo, was_changed := was_changed or action != "nothing")

    counts = Counter(repo.marks)
    assert [mark for mark, count in counts.items() if count > 1 and (mark.startswith("act") or not was_changed)] == []
    if ran:
        last_check = next(mark for mark in reversed(repo.marks) if mark.startswith("final"))
        assert last_check == f"final {repo.env['TARGET']} {repo.shell(FILES).out.strip()}", ran.err
        assert builder.lines <= set(repo.shell("cat *.txt").out.split()), ran.err
        assert repo.git("branch", "--show-current") != "elsewhere\n"

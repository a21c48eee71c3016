"""Random workflows from fixed seeds. Order is checked against marks that the nodes leave, not sandrun's own events."""

import itertools
import random
from collections import Counter

import pytest

# Marks its start and end, fails if told to, and prints a digest of all that it was given.
LEAF = """
echo "start $ID $AT" >> "$SIDE/marks"
sleep "$NAP"
if [ "$FAILS" = always ] || { [ "$FAILS" = once ] && [ ! -e "$SIDE/mended" ]; }; then
  echo "fail $ID $AT" >> "$SIDE/marks"; exit 1
fi
echo "end $ID $AT" >> "$SIDE/marks"
echo "$ID $AT $SEEN" | cksum
"""


class Builder:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.ids = (f"n{number}" for number in itertools.count())
        self.earlier = {}
        """For each leaf, the leaves that must have ended before it starts in the same item and round."""
        self.fails_once = []

    def block(self, depth, earlier, caught):
        nodes, leaves = {}, {}
        for _ in range(self.random.randint(3, 5) if depth == 0 else self.random.randint(1, 3)):
            node_id, node = next(self.ids), {}
            needs = list(nodes)[-1:]
            if self.random.random() < 0.65:
                needs = node["needs"] = self.random.sample(list(nodes), min(self.random.randint(0, 3), len(nodes)))
            before = earlier.union(*(leaves[need] for need in needs))
            leaves[node_id] = before | self.fill(node_id, node, needs, depth, before, caught)
            nodes[node_id] = node
        return nodes, set().union(*leaves.values()) - earlier

    def fill(self, node_id, node, needs, depth, before, caught):
        """Returns the leaves inside. A failure that comes only once is never handled, or the outputs would differ."""
        chance, at = self.random.random, "{{ env.AT }}"
        if chance() < 0.1:
            node["when"] = False
        if chance() < 0.25:
            node["for_each"], at = self.random.sample("abc", self.random.randint(0, 2)), at + "/{{ item }}"
        branch_at = at
        if chance() < 0.25:
            node["repeat"], at = {"max": 2, "until": "iteration.number == 2"}, at + "/{{ iteration.number }}"
        strategy = self.random.choice([None, None, None, "fallback", "branch", "continue"])
        if strategy == "continue" and "for_each" in node:
            strategy = "fallback"
        seen = " ".join(f"{{{{ nodes.{need}.status }}}} {{{{ nodes.{need}.output | default('-') }}}}" for need in needs)
        node["env"] = {"AT": at, "SEEN": f"{{{{ env.SEEN }}}} {seen}"}
        if depth < 2 and chance() < 0.35:
            node["nodes"], inside = self.block(depth + 1, before, caught or bool(strategy))
            if chance() < 0.3:
                node["finally"] = {(tidy := next(self.ids)): self.leaf(tidy, "never", before)}
        else:
            fails = "never" if chance() < 0.55 else "always" if caught or strategy else "once"
            leaf = self.leaf(node_id, fails, before)
            node.update(leaf, env=node["env"] | leaf["env"])
            inside = {node_id}
        if strategy == "branch":
            backup = self.leaf(backup_id := next(self.ids), "never", before)
            backup["env"]["AT"] = branch_at
            node["on_error"] = {"then": "recover", "branch": {backup_id: backup}}
        elif strategy:
            node["on_error"] = {"fallback": "fell back"} if strategy == "fallback" else "continue"
        return inside

    def leaf(self, node_id, fails, before):
        self.earlier[node_id] = before
        if fails == "once":
            self.fails_once.append(node_id)
        return {"run": LEAF, "env": {"ID": node_id, "FAILS": fails, "NAP": self.random.choice(["0", "0.01", "0.03"])}}

    def workflow(self):
        nodes, _ = self.block(0, set(), caught=False)
        output = {name: f"{{{{ nodes.{name}.output | default('none') }}}}" for name in nodes}
        return {
            "env": {"AT": "top", "SEEN": ""},
            "max_parallel": self.random.randint(1, 4),
            "nodes": nodes,
            "output": output,
        }


def check_attempt(builder, ran, marks):
    marks = [tuple(mark.split()) for mark in marks]
    starts = Counter((node, at) for what, node, at in marks if what == "start")
    assert all(count == 1 for count in starts.values()), "a node ran twice in one attempt"
    for position, (what, node, at) in enumerate(marks):
        for _, later_node, later_at in marks[position:] if what == "start" else []:
            same_pass = f"{at}/".startswith(f"{later_at}/") or f"{later_at}/".startswith(f"{at}/")
            assert not (later_node in builder.earlier[node] and same_pass), f"{node} started before {later_node} ended"
    unhandled = [node for what, node, _ in marks if what == "fail" and node in builder.fails_once]
    assert ran.code == (1 if unhandled else 0), ran.err


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_order_single_runs_exit_codes_and_resume_hold(project, seed):
    builder = Builder(seed)
    workflow = builder.workflow()
    flags = ["--keep-going"] * (seed % 2)
    first = project.run(workflow, *flags)
    check_attempt(builder, first, project.take_marks())
    recorded = {event["key"] for event in project.events() if event.get("status") == "succeeded" and "key" in event}

    project.flip("mended")
    last = first
    if first.code == 1:
        last = project.resume(*flags)
        check_attempt(builder, last, project.take_marks())
        events = list(itertools.dropwhile(lambda event: event.get("attempt") != 2, project.events()))
        repeated = [
            each
            for each in events
            if each["type"] == "node_finished" and each["key"] in recorded and not each["reused"]
        ]
        assert [each["path"] for each in repeated if each["kind"] == "run" and each["section"] == "nodes"] == []

    unbroken = project.run(workflow, *flags).exits(0)
    check_attempt(builder, unbroken, project.take_marks())
    assert last.exits(0).output == unbroken.output

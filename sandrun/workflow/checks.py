"""Finds the problems of a workflow that its shape alone does not show.

`node_problems` checks how the keys that all kinds of node share go together. `ReadChecker` checks that each template is
well formed, and reads only what is sure to exist by the time that it is rendered.
"""

from collections.abc import Iterator
from contextlib import suppress

from sandrun import limits
from sandrun.text import suggest
from sandrun.workflow.document import Location
from sandrun.workflow.graph import Graph, GraphNode
from sandrun.workflow.models import GroupNode, UsesNode
from sandrun.workflow.template_fields import Stage, TemplateField
from sandrun.workflow.templates import Read, as_template, is_template
from sandrun.workflow.values import describe

Problems = Iterator[tuple[Location, str]]

_ROOTS = ("inputs", "env", "run", "nodes", "item", "index", "iteration", "worktree")
_NODE_FIELDS = (
    *("status", "success", "output", "error", "stdout", "stderr", "exit_code", "completed", "results"),
    *("branch", "commits", "agent", "messages", "check"),
)
_WORKTREE_FIELDS = ("path", "branch", "base")
_RUN_FIELDS = ("id", "attempt", "artifacts", "error")
_STAGES_AFTER_THE_NODE = ("until", "commit", "rescue")


def node_problems(node: GraphNode) -> Problems:
    """Yields each problem, with its location from the node."""
    spec = node.spec
    if spec.for_each is not None and not isinstance(spec.for_each, str | list):
        yield ("for_each",), f"`for_each` takes a list, or an expression that gives one, not {describe(spec.for_each)}"
    if isinstance(spec.for_each, list) and len(spec.for_each) > limits.ITEMS:
        yield ("for_each",), f"the list passes the limit of {limits.ITEMS:,} items"
    if spec.max_parallel and spec.for_each is None:
        yield ("max_parallel",), "on a node, `max_parallel` limits its `for_each`; for the run, put it at the top"
    if spec.once_per:
        for problem in _backlog_problems(node, spec.once_per):
            yield ("once_per",), problem
    if spec.repeat and not (spec.repeat.until or spec.check or node.has_agent):
        problem = "give `until` or `check`: there is no agent in this loop to end it with the completion signal"
        yield ("repeat",), problem
    if spec.protect and not node.has_agent:
        yield ("protect",), "`protect` holds for agents, and this node has none"
    for key in ("worktree", "sandbox"):
        if getattr(spec, key) and not (spec.starts_program or spec.check or isinstance(spec, GroupNode | UsesNode)):
            yield (key,), f"a {spec.kind} node starts no program, so `{key}` would do nothing"
    if spec.for_each is not None and spec.worktree and spec.worktree.branch and not is_template(spec.worktree.branch):
        yield ("worktree", "branch"), "the items would share this branch; put `{{ index }}` or the item's name in it"


def _backlog_problems(node: GraphNode, key: str) -> Iterator[str]:
    if node.spec.for_each is None:
        yield "`once_per` gives a key to each item of a `for_each`, and this node has none"
        return
    if node.spec.always_run:
        yield "`always_run` would do again what `once_per` does once; put it on the node that makes the list"
    with suppress(ValueError):  # A template that is not well formed is reported with all others.
        names = {read[0] for read in node.graph.templates.reads(as_template(key))}
        if "item" not in names or not names.isdisjoint(("index", "run", "iteration")):
            yield "a key must name the same item in every run, so make it from `item`, as in `item.number`"
    worktrees_around = [each.spec.worktree for each in node.enclosing if each is not node]
    if any(worktree and not worktree.branch for worktree in worktrees_around):
        yield (
            "an item would be remembered as done while its work waits in a worktree that no later run finds; "
            "put the `worktree` beside the `for_each`, or give it a `branch`"
        )


class ReadChecker:
    """Checks the templates of one file, and reports to its document."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._inputs = graph.workflow.inputs
        self._nodes = graph.named

    def check(self) -> None:
        for node in (self._graph.root, *self._nodes.values()):
            for field in node.template_fields:
                for message in self._field_problems(field, node):
                    self._graph.document.report((*node.location, *field.location), message)

    def _field_problems(self, field: TemplateField, node: GraphNode) -> Iterator[str]:
        try:
            reads = self._graph.templates.reads(field.source)
        except ValueError as error:
            if field.location == ("once_per",):
                fix = "write an expression such as `item.number`"
            elif field.location[-1] in ("when", "until", "for_each"):
                fix = "write an expression such as `nodes.a.success and not inputs.b`"
            else:
                fix = "braces meant as text go between {% raw %} and {% endraw %}"
            yield f"invalid template: {error}; {fix}"
            return
        for read in sorted(reads):
            if message := self._read_problem(read, node, field.stage):
                yield message

    def _read_problem(self, read: Read, node: GraphNode, stage: Stage) -> str | None:
        match read:
            case ("inputs", name, *_) if name not in (*self._inputs, "get", "items", "keys", "values"):
                return f"there is no input `{name}`; {suggest(name, self._inputs)}"
            case ("run", name, *_) if name not in _RUN_FIELDS:
                return f"`run` has no `{name}`; {suggest(name, _RUN_FIELDS)}"
            case ("run", "error", *_) if all(each.section != "finally" for each in node.lineage_in_file):
                return "`run.error` exists only in `finally` nodes"
            case ("item" | "index" as name, *_) if not _in_fan_out(node, stage):
                return f"`{name}` exists only inside a node with `for_each`, and not in its `when` or `for_each`"
            case ("iteration", *keys):
                return self._iteration_problem(keys, _loop_around(node, stage))
            case ("worktree", *_) if not _in_worktree(node, stage):
                return "`worktree` exists only inside a node with `worktree`; afterwards, read `nodes.ID.branch`"
            case ("worktree", name, *_) if name not in _WORKTREE_FIELDS:
                return f"`worktree` has no `{name}`; {suggest(name, _WORKTREE_FIELDS)}"
            case ("nodes",):
                return "name the node to read, as in `nodes.ID.output`"
            case ("nodes", node_id, *keys):
                return self._node_problem(node_id, keys) or why_unreadable(self._nodes[node_id], node, stage)
            case (name, *_) if name not in _ROOTS:
                return f"a template knows no `{name}`; {self._suggest_root(name)}"
        return None

    def _suggest_root(self, name: str) -> str:
        if name in self._nodes:
            return f"did you mean `nodes.{name}`?"
        if name in self._inputs:
            return f"did you mean `inputs.{name}`?"
        return suggest(name, _ROOTS)

    def _node_problem(self, node_id: str, keys: list[str]) -> str | None:
        if node_id not in self._nodes:
            return f"there is no node `{node_id}`; {suggest(node_id, self._nodes)}"
        if not keys:
            return f"say what to read of `{node_id}`, as in `nodes.{node_id}.output` or `nodes.{node_id}.success`"
        spec = self._nodes[node_id].spec
        field, *inner_keys = keys
        if field not in _NODE_FIELDS:
            return f"a node has no `{field}`; {suggest(field, _NODE_FIELDS)}"
        if field == "results" and spec.for_each is None:
            return f"`{node_id}` has no `results`, as it has no `for_each`; read its `output`"
        if field == "messages" and not spec.calls_agent:
            return f"`{node_id}` has no `messages`, as it is not an agent node"
        if field in ("branch", "commits") and not spec.worktree:
            return f"`{node_id}` has no `{field}`, as it has no `worktree`"
        if field == "check":
            if not self._nodes[node_id].check:
                return f"`{node_id}` has no `check`"
            if spec.for_each is not None:
                return f"`{node_id}` has a check for each item, and each of its `results` has one"
            if inner_keys:
                return self._node_problem(f"{node_id}.check", inner_keys)
        return None

    def _iteration_problem(self, keys: list[str], loop: GraphNode | None) -> str | None:
        if loop is None:
            return "`iteration` exists only inside a node with `repeat`"
        match keys:
            case ["previous", node_id, *rest]:
                target = self._nodes.get(node_id)
                if target and not loop.encloses(target):
                    return f"`{node_id}` is not in the loop `{loop.name}`; read it as `nodes.{node_id}`"
                return self._node_problem(node_id, rest or ["status"])
            case [name, *_] if name not in ("number", "previous"):
                return f"`iteration` has no `{name}`; {suggest(name, ('number', 'previous'))}"
        return None


def why_unreadable(target: GraphNode, reader: GraphNode, stage: Stage) -> str | None:
    """Says why `reader` may not read the result of `target` at this stage, or returns None if it may."""
    # Each of these leads down from the innermost node that the two have in common, which it leaves out.
    to_reader = [each for each in reader.lineage_in_file if each not in target.lineage_in_file]
    to_target = [each for each in target.lineage_in_file if each not in reader.lineage_in_file]
    if target is reader:
        has_ended = stage in _STAGES_AFTER_THE_NODE
    elif not to_target:  # The reader is inside the target.
        has_ended = to_reader[0].section == "branch"
    elif not to_reader:  # The target is inside the reader.
        has_ended = to_target[0].section in _sections_ended_by(stage)
    else:
        has_ended = reader.follows(target)
    if not has_ended:
        message = f"`{target.name}` is not sure to have ended by here"
        if reader.loop and reader.loop.encloses(target):
            return f"{message}; its last round is `iteration.previous.{target.name}`"
        if to_reader and to_target and to_reader[0].section == to_target[0].section:
            return f"{message}; {_how_to_order(to_target[0], to_reader[0])}"
        return message
    for each in to_target[:-1]:
        if each.spec.for_each is not None:
            return f"`{target.name}` runs once an item; read `nodes.{each.name}.output` or `.results`"
    return None


def _sections_ended_by(stage: Stage) -> tuple[str, ...]:
    if stage in _STAGES_AFTER_THE_NODE:
        return ("nodes", "check", "finally")
    if stage == "output":
        return ("nodes", "check")
    return ()


def _how_to_order(first: GraphNode, second: GraphNode) -> str:
    if first.follows(second):  # `needs` would make a cycle.
        return f"`{first.name}` runs after `{second.name}`, so move it above that"
    return f"put `{first.name}` in the `needs` of `{second.name}`"


def _in_fan_out(node: GraphNode, stage: Stage) -> bool:
    """Tells whether a template of `node` at this stage is rendered for an item of a `for_each`."""
    around = node.lineage_in_file
    if stage == "before":
        around.remove(node)
    return any(each.spec.for_each is not None for each in around)


def _in_worktree(node: GraphNode, stage: Stage) -> bool:
    around = node.enclosing_in_file
    if stage in ("before", "setup", "rescue"):
        around.remove(node)
    return any(each.spec.worktree for each in around)


def _loop_around(node: GraphNode, stage: Stage) -> GraphNode | None:
    around = node.enclosing_in_file
    if stage in ("before", "setup", "commit", "rescue"):
        around.remove(node)
    return next((each for each in around if each.spec.repeat), None)

"""Checks that each template is well formed and reads only what is sure to exist by then."""

from sandrun.text import suggest
from sandrun.workflow.document import Document, Location
from sandrun.workflow.graph import Graph, GraphNode
from sandrun.workflow.models import Workflow
from sandrun.workflow.template_fields import Stage, TemplateField
from sandrun.workflow.templates import Read, Templates

NODE_FIELDS = (
    *("status", "success", "output", "error", "stdout", "stderr", "exit_code", "completed", "results"),
    *("branch", "commits", "agent", "messages", "check"),
)
_ROOTS = ("inputs", "env", "run", "nodes", "item", "index", "iteration", "worktree")
_WORKTREE_FIELDS = ("path", "branch", "base")
_RUN_FIELDS = ("id", "attempt", "artifacts", "error")
_READABLE_INSIDE = {
    "output": ("nodes", "check"),
    **dict.fromkeys(("until", "commit", "rescue"), ("nodes", "check", "finally")),
}


class ReadChecker:
    def __init__(self, workflow: Workflow, graph: Graph, templates: Templates, document: Document) -> None:
        self.workflow, self.graph, self.templates, self.document = workflow, graph, templates, document

    def check(self) -> None:
        for node in (self.graph.root, *self.graph.named.values()):
            for field in node.template_fields:
                self._check_field(field, node, (*node.location, *field.location))

    def _check_field(self, field: TemplateField, node: GraphNode, location: Location) -> None:
        try:
            reads = self.templates.reads(field.source)
        except ValueError as error:
            if field.location == ("once_per",):
                fix = "write an expression such as `item.number`"
            elif field.location[-1] in ("when", "until", "for_each"):
                fix = "write an expression such as `nodes.a.success and not inputs.b`"
            else:
                fix = "braces meant as text go between {% raw %} and {% endraw %}"
            self.document.report(location, f"invalid template: {error}; {fix}")
            return
        for read in sorted(reads):
            if message := self._problem(read, node, field.stage):
                self.document.report(location, message)

    def _problem(self, read: Read, node: GraphNode, stage: Stage) -> str | None:
        match read:
            case ("inputs", name, *_) if name not in (*self.workflow.inputs, "get", "items", "keys", "values"):
                return f"there is no input `{name}`; {suggest(name, self.workflow.inputs)}"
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
                return self._node_problem(node_id, keys) or why_unreadable(self.graph.named[node_id], node, stage)
            case (name, *_) if name not in _ROOTS:
                meant = "nodes" if name in self.graph.named else "inputs" if name in self.workflow.inputs else None
                fix = f"did you mean `{meant}.{name}`?" if meant else suggest(name, _ROOTS)
                return f"a template knows no `{name}`; {fix}"
        return None

    def _node_problem(self, node_id: str, keys: list[str]) -> str | None:
        if node_id not in self.graph.named:
            return f"there is no node `{node_id}`; {suggest(node_id, self.graph.named)}"
        if not keys:
            return f"say what to read of `{node_id}`, as in `nodes.{node_id}.output` or `nodes.{node_id}.success`"
        if keys[0] not in NODE_FIELDS:
            return f"a node has no `{keys[0]}`; {suggest(keys[0], NODE_FIELDS)}"
        if keys[0] == "results" and self.graph.named[node_id].spec.for_each is None:
            return f"`{node_id}` has no `results`, as it has no `for_each`; read its `output`"
        if keys[0] == "messages" and not self.graph.named[node_id].spec.calls_agent:
            return f"`{node_id}` has no `messages`, as it is not an agent node"
        if keys[0] == "check" and not self.graph.named[node_id].check:
            return f"`{node_id}` has no `check`"
        if keys[0] == "check" and self.graph.named[node_id].spec.for_each is not None:
            return f"`{node_id}` has a check for each item, and each of its `results` has one"
        if keys[0] == "check" and keys[1:]:
            return self._node_problem(f"{node_id}.check", keys[1:])
        if keys[0] in ("branch", "commits") and not self.graph.named[node_id].spec.worktree:
            return f"`{node_id}` has no `{keys[0]}`, as it has no `worktree`"
        return None

    def _iteration_problem(self, keys: list[str], loop: GraphNode | None) -> str | None:
        if loop is None:
            return "`iteration` exists only inside a node with `repeat`"
        match keys:
            case ["previous", node_id, *rest]:
                target = self.graph.named.get(node_id)
                if target and not loop.encloses(target):
                    return f"`{node_id}` is not in the loop `{loop.name}`; read it as `nodes.{node_id}`"
                return self._node_problem(node_id, rest or ["status"])
            case [name, *_] if name not in ("number", "previous"):
                return f"`iteration` has no `{name}`; {suggest(name, ('number', 'previous'))}"
        return None


def why_unreadable(target: GraphNode, reader: GraphNode, stage: Stage) -> str | None:
    """Why `reader` may not read `target` at this stage."""
    mine, theirs = reader.lineage_in_file, target.lineage_in_file
    shared = sum(a is b for a, b in zip(mine, theirs, strict=False))
    if target is reader:
        ended = stage in ("until", "commit", "rescue")
    elif shared == len(theirs):
        ended = mine[shared].section == "branch"
    elif shared == len(mine):
        ended = theirs[shared].section in _READABLE_INSIDE.get(stage, ())
    else:
        ended = mine[-1].follows(target)
    if not ended:
        message = f"`{target.name}` is not sure to have ended by here"
        if reader.loop and reader.loop.encloses(target):
            return f"{message}; its last round is `iteration.previous.{target.name}`"
        if shared < min(len(mine), len(theirs)) and mine[shared].section == theirs[shared].section:
            first, second = theirs[shared].name, mine[shared].name
            if theirs[shared].follows(mine[shared]):  # `needs` would make a cycle.
                return f"{message}; `{first}` runs after `{second}`, so move it above that"
            return f"{message}; put `{first}` in the `needs` of `{second}`"
        return message
    if fan_out := next((each for each in theirs[shared:-1] if each.spec.for_each is not None), None):
        return f"`{target.name}` runs once an item; read `nodes.{fan_out.name}.output` or `.results`"
    return None


def _in_fan_out(node: GraphNode, stage: Stage) -> bool:
    return any(
        each.spec.for_each is not None
        for each in (node.lineage_in_file[:-1] if stage == "before" else node.lineage_in_file)
    )


def _in_worktree(node: GraphNode, stage: Stage) -> bool:
    around = node.lineage_in_file[:-1] if stage in ("before", "setup", "rescue") else node.lineage_in_file
    return any(each.spec.worktree and each.encloses(node) for each in around)


def _loop_around(node: GraphNode, stage: Stage) -> GraphNode | None:
    outside_its_own = stage in ("before", "setup", "commit", "rescue")
    around = node.lineage_in_file[:-1] if outside_its_own else node.lineage_in_file
    return next((each for each in reversed(around) if each.spec.repeat and each.encloses(node)), None)

"""Where each node stands in the file, what it waits for, and what is sure to have ended before it."""

from collections.abc import Iterator, Sequence
from dataclasses import field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import takewhile

from sandrun import limits
from sandrun.events import Section
from sandrun.light_dataclasses import mutable_dataclass
from sandrun.text import suggest
from sandrun.workflow.document import Document, Location
from sandrun.workflow.models import BaseNode, Workflow
from sandrun.workflow.options import SandboxSettings
from sandrun.workflow.template_fields import TemplateField, node_fields, workflow_fields
from sandrun.workflow.templates import Templates, is_template, strings_in

SECTIONS: tuple[Section, ...] = ("nodes", "check", "finally", "branch")
"""In the order in which they run."""


@mutable_dataclass
class GraphNode:
    """A node in its place in the run. A file's root is a group.

    The root of the run's own file has an empty id. That of a used file has the id of its `uses` node, and is the one
    node inside that.
    """

    graph: "Graph"
    """Of its file."""
    id: str
    """Unique in the run: `review/check` is `check` in the file that `review` uses."""
    spec: BaseNode
    parent: "GraphNode | None"
    section: Section
    location: Location
    number: int
    """Its position among its siblings."""
    needs: list["GraphNode"] = field(default_factory=list)
    blocks: dict[Section, list["GraphNode"]] = field(default_factory=dict)
    earlier: int = 0
    """A bit for each sibling that it needs, directly or not."""
    says_idempotent: bool | None = None
    """What it or its nearest group declares."""
    backups: Sequence[BaseNode] = ()
    """For `agent: [a, b]`, the node as each provider after the first would get it."""

    @property
    def name(self) -> str:
        """Its id in its own file."""
        return self.id.rpartition("/")[2]

    @property
    def used(self) -> "Graph | None":
        """The file that it runs."""
        return next((each.graph for each in self.block("nodes")[:1] if each.graph is not self.graph), None)

    @property
    def body(self) -> "GraphNode":
        """What holds its `nodes` and `finally`."""
        return self.used.root if self.used else self

    @property
    def check(self) -> "GraphNode | None":
        """The child that runs its `check`."""
        return next(iter(self.block("check")), None)

    @property
    def judges(self) -> list["GraphNode"]:
        """The checks that will judge its work: its own, those around it, and those later in its group."""
        holders = [each for each in reversed(self.lineage) if each.encloses(self)]
        if self.parent:
            siblings = self.parent.checked_children
            holders[1:1] = [each for each in siblings if each.section == self.section and each.follows(self)]
        return [each.check for each in holders if each.check]

    @property
    def protected_by(self) -> "GraphNode | None":
        """The node whose `protect` applies to it: itself, or the nearest around it."""
        around = (each for each in reversed(self.lineage) if each.encloses(self))
        return next((each for each in around if each.spec.protect is not None), None)

    @property
    def protectors(self) -> list["GraphNode"]:
        """All the nodes whose `protect` holds for it: those around it, as far out as one that says `false`."""
        around = (each for each in reversed(self.lineage) if each.encloses(self) and each.spec.protect is not None)
        return list(takewhile(lambda each: each.spec.protect, around))

    @cached_property
    def checked_children(self) -> list["GraphNode"]:
        """Those whose check runs in its own tree, and once."""
        children = (child for block in self.blocks.values() for child in block)
        return [each for each in children if each.check and not each.spec.worktree and each.spec.for_each is None]

    @cached_property
    def template_fields(self) -> tuple[TemplateField, ...]:
        """Its templates. Not to be asked for before its `prompt_file` is read."""
        return tuple(node_fields(self.spec, self.backups))

    @property
    def providers(self) -> list[str]:
        """The agents that it tries, in order."""
        return [each.provider for each in (self.spec, *self.backups) if each.provider]

    @property
    def lineage(self) -> list["GraphNode"]:
        """From the root down to itself."""
        return [*self.parent.lineage, self] if self.parent else [self]

    @property
    def lineage_in_file(self) -> list["GraphNode"]:
        return [each for each in self.lineage if each.graph is self.graph]

    def block(self, section: Section) -> list["GraphNode"]:
        return self.blocks.get(section, [])

    def walk(self) -> Iterator["GraphNode"]:
        """Itself and all inside it."""
        yield self
        for block in self.blocks.values():
            for child in block:
                yield from child.walk()

    def encloses(self, other: "GraphNode") -> bool:
        """Whether `other` is this node or in its body, as opposed to its error branch or outside it."""
        lineage = other.lineage
        if self not in lineage:
            return False
        return other is self or lineage[lineage.index(self) + 1].section != "branch"

    @property
    def loop(self) -> "GraphNode | None":
        """The nearest `repeat` of its file whose rounds run this node."""
        return next((each for each in reversed(self.lineage_in_file) if each.spec.repeat and each.encloses(self)), None)

    @cached_property
    def awaits_signal(self) -> bool:
        """For a loop with no `until`: whether it takes the completion signal to end it, and not just its check."""
        return not self.check or any(each.spec.asks_for_signal for each in self.walk() if self.encloses(each))

    @property
    def loop_goal(self) -> str:
        """What ends its `repeat`, in words."""
        assert self.spec.repeat
        goals = ["its check passes"] if self.check else []
        if self.spec.repeat.until:
            goals.append(self.spec.repeat.until)
        elif self.awaits_signal:
            goals.append("the completion signal")
        return " and ".join(goals)

    @property
    def open_round_limit(self) -> str | None:
        """Its `repeat.max` as written, until the inputs that it reads are known."""
        return self.graph.open_template((*self.location, "repeat", "max"))

    @property
    def sandbox(self) -> SandboxSettings | None:
        """The sandbox that applies to it: its own, or the nearest around it."""
        declared = (each.spec.sandbox for each in reversed(self.lineage) if each.encloses(self))
        return next((each for each in declared if each is not None), None) or None

    def follows(self, other: "GraphNode") -> bool:
        """Whether `other`, which is neither around nor inside this node, ends before this node starts."""
        for mine, theirs in zip(self.lineage, other.lineage, strict=False):
            if mine is not theirs:
                if mine.section == theirs.section:
                    return bool(mine.earlier >> theirs.number & 1)
                return SECTIONS.index(theirs.section) < SECTIONS.index(mine.section)
        return False


class Graph:
    """One file's nodes. A file that is used twice has two graphs."""

    def __init__(self, workflow: Workflow, document: Document, caller: GraphNode | None = None) -> None:
        self.workflow, self.document = workflow, document
        self.top: Graph = caller.graph.top if caller else self
        """That of the run's own file."""
        self.prefix = f"{caller.id}/" if caller else ""
        self.has_stand_ins = False
        self.root = GraphNode(self, caller.id if caller else "", workflow.as_group(), caller, "nodes", (), 0)
        self.root.template_fields = tuple(workflow_fields(workflow))
        self.named: dict[str, GraphNode] = {}
        """This file's nodes, by the ids that it gives them."""
        self._add_blocks(self.root)
        for node in self.root.walk():
            for siblings in node.blocks.values():
                self._link(siblings)
        self.templates = Templates([*self.named, *workflow.inputs])

    @cached_property
    def nodes(self) -> dict[str, GraphNode]:
        """By id, with those of the files that it uses, and no root. Not to be asked for before those are loaded."""
        return {node.id: node for node in self.root.walk() if node is not node.graph.root}

    @cached_property
    def graphs(self) -> list["Graph"]:
        """Itself and those of the files that it uses, directly or not."""
        return [self, *(node.used for node in self.nodes.values() if node.used)]

    @cached_property
    def secrets(self) -> frozenset[str]:
        """The variables that any file of the run lists as secret."""
        return frozenset(name for each in self.top.graphs for name in each.workflow.secrets)

    def place(self, location: Location) -> str:
        problem = self.document.problem(location, "")
        return f"{problem.file}:{problem.line}"

    def open_template(self, location: Location) -> str | None:
        """A template in that key, while the file waits for inputs: the key may then hold only a stand-in."""
        written = self.document.root if self.has_stand_ins else None
        for step in location:
            written = written.get(step) if isinstance(written, dict) else None
        return next((text for _, text in strings_in(written) if is_template(text)), None)

    def _add_blocks(self, parent: GraphNode) -> None:
        for section, specs in parent.spec.blocks().items():
            location = (*parent.location, *(("on_error", section) if section == "branch" else (section,)))
            if specs and sum(each is not each.graph.root for each in parent.lineage) > limits.GROUP_DEPTH:
                self.document.report(location, f"groups nest deeper than the limit of {limits.GROUP_DEPTH} levels")
                raise self.document.refusal()
            siblings = parent.blocks[section] = []
            for number, (node_id, spec) in enumerate(specs.items()):
                node = GraphNode(self, self.prefix + node_id, spec, parent, section, (*location, node_id), number)
                siblings.append(node)
                if (first := self.named.setdefault(node_id, node)) is not node:
                    line, _ = self.document.position(first.location)
                    self.document.report(node.location, f"the id `{node_id}` is also on line {line}; rename one")
                self._add_blocks(node)
        if parent.spec.check:
            self._add_check(parent, parent.spec.check)

    def _add_check(self, parent: GraphNode, spec: BaseNode) -> None:
        name = f"{'workflow' if parent is self.root else parent.name}.check"
        node = GraphNode(self, self.prefix + name, spec, parent, "check", (*parent.location, "check"), 0)
        if self.named.setdefault(name, node) is not node:
            self.document.report(node.location, f"the node `workflow` has a check named `{name}` too; rename that node")
        blocks = {**parent.blocks, "check": [node]}
        parent.blocks = {section: blocks[section] for section in SECTIONS if section in blocks}

    def _link(self, siblings: list[GraphNode]) -> None:
        by_id = {node.name: node for node in siblings}
        for node in siblings:
            if node.spec.needs is None:
                node.needs = [siblings[node.number - 1]] if node.number else []
            for index, needed in enumerate(node.spec.needs or []):
                if needed not in by_id:
                    self.document.report((*node.location, "needs", index), self._explain_need(needed, by_id))
                elif by_id[needed] not in node.needs:
                    node.needs.append(by_id[needed])
        try:
            for node in in_order(siblings):
                for need in node.needs:
                    node.earlier |= need.earlier | 1 << need.number
        except CycleError as error:
            cycle: list[GraphNode] = error.args[1]
            culprit = next(node for node in cycle if node.spec.needs)
            chain = " needs ".join(node.name for node in reversed(cycle[-20:]))
            fix = "a node without `needs` follows the one above it, and `needs: []` frees it"
            self.document.report((*culprit.location, "needs"), f"these nodes wait for each other: {chain}; {fix}")

    def _explain_need(self, needed: str, siblings: dict[str, GraphNode]) -> str:
        if needed in self.named:
            return f"`needs` names nodes of the same block, and `{needed}` is in another; order their groups instead"
        return f"there is no node `{needed}`; {suggest(needed, siblings)}"


def in_order(siblings: list[GraphNode]) -> list[GraphNode]:
    """An order in which `siblings` can run."""
    return list(TopologicalSorter({node: node.needs for node in siblings}).static_order())

"""Where each node stands in the file, what it waits for, and what is sure to have ended before it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

from sandrun import limits
from sandrun.events import Section
from sandrun.text import suggest
from sandrun.workflow.document import Document, Location
from sandrun.workflow.models import AgentNode, Node, Workflow
from sandrun.workflow.options import SandboxSettings
from sandrun.workflow.template_fields import TemplateField, backup_fields, node_fields

SECTIONS: tuple[Section, ...] = ("nodes", "finally", "branch")
"""In the order in which they run."""


@dataclass(eq=False)
class GraphNode:
    id: str
    spec: Node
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
    agents: list[AgentNode] = field(default_factory=list)
    """An agent node as each provider of its list would get it, in order. The first is the node itself."""

    @cached_property
    def template_fields(self) -> tuple[TemplateField, ...]:
        """Its templates. Not to be asked for before its `prompt_file` is read."""
        return (*node_fields(self.spec), *backup_fields(self.agents[1:]))

    @property
    def lineage(self) -> list["GraphNode"]:
        """From its outermost group down to itself."""
        return [*self.parent.lineage, self] if self.parent else [self]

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
        """The nearest `repeat` whose rounds run this node."""
        return next((each for each in reversed(self.lineage) if each.spec.repeat and each.encloses(self)), None)

    def sandbox_within(self, workflow: Workflow) -> SandboxSettings | None:
        """The sandbox that applies to it: its own, or the nearest around it."""
        declared = [workflow.sandbox, *(each.spec.sandbox for each in self.lineage if each.encloses(self))]
        return next((each for each in reversed(declared) if each is not None), None) or None

    def follows(self, other: "GraphNode") -> bool:
        """Whether `other`, which is neither around nor inside this node, ends before this node starts."""
        for mine, theirs in zip(self.lineage, other.lineage, strict=False):
            if mine is not theirs:
                if mine.section == theirs.section:
                    return bool(mine.earlier >> theirs.number & 1)
                return SECTIONS.index(theirs.section) < SECTIONS.index(mine.section)
        return False


class Graph:
    def __init__(self, workflow: Workflow, document: Document) -> None:
        self._document = document
        self.nodes: dict[str, GraphNode] = {}
        self.continuers: dict[str, list[GraphNode]] = defaultdict(list)
        """By a node's id, those that continue its session."""
        self._siblings: list[list[GraphNode]] = []
        self.blocks = {name: self._add(nodes, None, name, (name,)) for name, nodes in workflow.blocks().items()}
        for siblings in self._siblings:
            self._link(siblings)

    def _add(
        self, nodes: dict[str, Node], parent: GraphNode | None, section: Section, location: Location
    ) -> list[GraphNode]:
        if nodes and parent and len(parent.lineage) > limits.GROUP_DEPTH:
            self._document.report(location, f"groups nest deeper than the limit of {limits.GROUP_DEPTH} levels")
            raise self._document.refusal()
        siblings = []
        for number, (node_id, spec) in enumerate(nodes.items()):
            node = GraphNode(node_id, spec, parent, section, (*location, node_id), number)
            if (first := self.nodes.setdefault(node_id, node)) is not node:
                line, _ = self._document.position(first.location)
                self._document.report(node.location, f"the id `{node_id}` is also on line {line}; rename one")
            if isinstance(spec, AgentNode) and spec.session and spec.session.continue_:
                self.continuers[spec.session.continue_].append(node)
            for name, inner in spec.blocks().items():
                under = ("on_error", name) if name == "branch" else (name,)
                node.blocks[name] = self._add(inner, node, name, (*node.location, *under))
            siblings.append(node)
        self._siblings.append(siblings)
        return siblings

    def _link(self, siblings: list[GraphNode]) -> None:
        by_id = {node.id: node for node in siblings}
        for node in siblings:
            if node.spec.needs is None:
                node.needs = [siblings[node.number - 1]] if node.number else []
            for index, needed in enumerate(node.spec.needs or []):
                if needed not in by_id:
                    self._document.report((*node.location, "needs", index), self._explain_need(needed, by_id))
                elif by_id[needed] not in node.needs:
                    node.needs.append(by_id[needed])
        try:
            for node in in_order(siblings):
                for need in node.needs:
                    node.earlier |= need.earlier | 1 << need.number
        except CycleError as error:
            cycle: list[GraphNode] = error.args[1]
            culprit = next(node for node in cycle if node.spec.needs)
            chain = " needs ".join(node.id for node in reversed(cycle[-20:]))
            fix = "a node without `needs` follows the one above it, and `needs: []` frees it"
            self._document.report((*culprit.location, "needs"), f"these nodes wait for each other: {chain}; {fix}")

    def _explain_need(self, needed: str, siblings: dict[str, GraphNode]) -> str:
        if needed in self.nodes:
            return f"`needs` names nodes of the same block, and `{needed}` is in another; order their groups instead"
        return f"there is no node `{needed}`; {suggest(needed, siblings)}"


def in_order(siblings: list[GraphNode]) -> list[GraphNode]:
    """An order in which `siblings` can run."""
    return list(TopologicalSorter({node: node.needs for node in siblings}).static_order())

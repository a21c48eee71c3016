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
from sandrun.workflow.slots import Slot, backup_slots, node_slots

SECTIONS: tuple[Section, ...] = ("nodes", "finally", "branch")
"""In the order in which they run."""


@dataclass(eq=False)
class Place:
    id: str
    node: Node
    parent: "Place | None"
    section: Section
    location: Location
    number: int
    """Its position among its siblings."""
    needs: list["Place"] = field(default_factory=list)
    blocks: dict[Section, list["Place"]] = field(default_factory=dict)
    earlier: int = 0
    """A bit for each sibling that it needs, directly or not."""
    says_idempotent: bool | None = None
    """What it or its nearest group declares."""
    agents: list[AgentNode] = field(default_factory=list)
    """An agent node as each provider of its list would get it, in order. The first is the node itself."""

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        """Its templates. Not to be asked for before its `prompt_file` is read."""
        return (*node_slots(self.node), *backup_slots(self.agents[1:]))

    @property
    def lineage(self) -> list["Place"]:
        """From its outermost group down to itself."""
        return [*self.parent.lineage, self] if self.parent else [self]

    def block(self, section: Section) -> list["Place"]:
        return self.blocks.get(section, [])

    def walk(self) -> Iterator["Place"]:
        """Itself and all inside it."""
        yield self
        for block in self.blocks.values():
            for child in block:
                yield from child.walk()

    def encloses(self, other: "Place") -> bool:
        """Whether `other` is this node or in its body, as opposed to its error branch or outside it."""
        lineage = other.lineage
        if self not in lineage:
            return False
        return other is self or lineage[lineage.index(self) + 1].section != "branch"

    @property
    def loop(self) -> "Place | None":
        """The nearest `repeat` whose rounds run this node."""
        return next((each for each in reversed(self.lineage) if each.node.repeat and each.encloses(self)), None)

    def sandbox_within(self, workflow: Workflow) -> SandboxSettings | None:
        """The sandbox that applies to it: its own, or the nearest around it."""
        declared = [workflow.sandbox, *(each.node.sandbox for each in self.lineage if each.encloses(self))]
        return next((each for each in reversed(declared) if each is not None), None) or None

    def follows(self, other: "Place") -> bool:
        """Whether `other`, which is neither around nor inside this node, ends before this node starts."""
        for mine, theirs in zip(self.lineage, other.lineage, strict=False):
            if mine is not theirs:
                if mine.section == theirs.section:
                    return bool(mine.earlier >> theirs.number & 1)
                return SECTIONS.index(theirs.section) < SECTIONS.index(mine.section)
        return False


class Outline:
    def __init__(self, workflow: Workflow, document: Document) -> None:
        self._document = document
        self.places: dict[str, Place] = {}
        self.continuers: dict[str, list[Place]] = defaultdict(list)
        """By a node's id, those that continue its session."""
        self._siblings: list[list[Place]] = []
        self.blocks = {name: self._add(nodes, None, name, (name,)) for name, nodes in workflow.blocks().items()}
        for siblings in self._siblings:
            self._link(siblings)

    def _add(self, nodes: dict[str, Node], parent: Place | None, section: Section, location: Location) -> list[Place]:
        if nodes and parent and len(parent.lineage) > limits.GROUP_DEPTH:
            self._document.report(location, f"groups nest deeper than the limit of {limits.GROUP_DEPTH} levels")
            raise self._document.refusal()
        siblings = []
        for number, (node_id, node) in enumerate(nodes.items()):
            place = Place(node_id, node, parent, section, (*location, node_id), number)
            if (first := self.places.setdefault(node_id, place)) is not place:
                line, _ = self._document.position(first.location)
                self._document.report(place.location, f"the id `{node_id}` is also on line {line}; rename one")
            if isinstance(node, AgentNode) and node.session and node.session.continue_:
                self.continuers[node.session.continue_].append(place)
            for name, inner in node.blocks().items():
                under = ("on_error", name) if name == "branch" else (name,)
                place.blocks[name] = self._add(inner, place, name, (*place.location, *under))
            siblings.append(place)
        self._siblings.append(siblings)
        return siblings

    def _link(self, siblings: list[Place]) -> None:
        by_id = {place.id: place for place in siblings}
        for place in siblings:
            if place.node.needs is None:
                place.needs = [siblings[place.number - 1]] if place.number else []
            for index, needed in enumerate(place.node.needs or []):
                if needed not in by_id:
                    self._document.report((*place.location, "needs", index), self._explain_need(needed, by_id))
                elif by_id[needed] not in place.needs:
                    place.needs.append(by_id[needed])
        try:
            for place in in_order(siblings):
                for need in place.needs:
                    place.earlier |= need.earlier | 1 << need.number
        except CycleError as error:
            cycle: list[Place] = error.args[1]
            culprit = next(place for place in cycle if place.node.needs)
            chain = " needs ".join(place.id for place in reversed(cycle[-20:]))
            fix = "a node without `needs` follows the one above it, and `needs: []` frees it"
            self._document.report((*culprit.location, "needs"), f"these nodes wait for each other: {chain}; {fix}")

    def _explain_need(self, needed: str, siblings: dict[str, Place]) -> str:
        if needed in self.places:
            return f"`needs` names nodes of the same block, and `{needed}` is in another; order their groups instead"
        return f"there is no node `{needed}`; {suggest(needed, siblings)}"


def in_order(siblings: list[Place]) -> list[Place]:
    """An order in which `siblings` can run."""
    return list(TopologicalSorter({place: place.needs for place in siblings}).static_order())

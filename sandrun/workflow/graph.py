"""The nodes of a workflow as a graph.

It tells what is around and inside each node, what the node waits for, and what is sure to have ended before it.
"""

import os
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from sandrun import limits
from sandrun.errors import WorkflowError
from sandrun.events import Section
from sandrun.text import suggest
from sandrun.workflow.document import Document, Location
from sandrun.workflow.models import BaseNode, Workflow
from sandrun.workflow.options import SandboxSettings
from sandrun.workflow.template_fields import TemplateField, node_fields, workflow_fields
from sandrun.workflow.templates import Templates, is_template, strings_in

SECTIONS: tuple[Section, ...] = ("nodes", "check", "finally", "branch")
"""The blocks of nodes that a node can have, in the order in which they run."""
_LONGEST_CYCLE_SHOWN = 20


class GraphNode:
    """A node in its place in the run. A file's root is a group.

    The root of the run's own file has an empty id. That of a used file has the id of its `uses` node, and is the one
    node inside that.
    """

    def __init__(
        self,
        graph: "Graph",
        id: str,
        spec: BaseNode,
        parent: "GraphNode | None",
        section: Section,
        location: Location,
        number: int,
    ) -> None:
        self.graph = graph
        """The graph of its own file."""
        self.id = id
        """It is unique in the run: `review/check` is `check` in the file that `review` uses."""
        self.spec = spec
        self.parent = parent
        self.section = section
        self.location = location
        self.number = number
        """Its position among its siblings."""
        self.needs: list[GraphNode] = []
        self.blocks: dict[Section, list[GraphNode]] = {}
        self.earlier = 0
        """The siblings that it needs, directly or not, as a set of bits: bit N is the sibling whose `number` is N."""
        self.says_idempotent: bool | None = None
        """The `idempotent` that it or its nearest group declares."""
        self.backups: Sequence[BaseNode] = ()
        """For `agent: [a, b]`, the node as each provider after the first would get it."""

    @property
    def name(self) -> str:
        """Its id in its own file."""
        return self.id.rpartition("/")[2]

    @property
    def used(self) -> "Graph | None":
        """The graph of the file that it runs, if it is a `uses` node."""
        children = self.block("nodes")
        if children and children[0].graph is not self.graph:
            return children[0].graph
        return None

    @property
    def body(self) -> "GraphNode":
        """The node that holds its `nodes` and `finally`: itself, or the root of the file that it uses."""
        return self.used.root if self.used else self

    @property
    def check(self) -> "GraphNode | None":
        """The child that runs its `check`."""
        return next(iter(self.block("check")), None)

    @property
    def judges(self) -> list["GraphNode"]:
        """The checks that will judge its work: its own, those later in its group, and those around it."""
        later_siblings = []
        if self.parent:
            siblings = self.parent.checked_children
            later_siblings = [each for each in siblings if each.section == self.section and each.follows(self)]
        holders = [self, *later_siblings, *self.enclosing[1:]]
        return [each.check for each in holders if each.check]

    @property
    def protected_by(self) -> "GraphNode | None":
        """The node whose `protect` applies to it: itself, or the nearest around it."""
        return next((each for each in self.enclosing if each.spec.protect is not None), None)

    @property
    def protectors(self) -> list["GraphNode"]:
        """All the nodes whose `protect` holds for it: those around it, as far out as one that says `false`."""
        declaring = [each for each in self.enclosing if each.spec.protect is not None]
        return list(takewhile(lambda each: each.spec.protect, declaring))

    @cached_property
    def checked_children(self) -> list["GraphNode"]:
        """The children that have a check which runs once, and in this node's own tree."""
        found = []
        for block in self.blocks.values():
            found += [each for each in block if each.check and not each.spec.worktree and each.spec.for_each is None]
        return found

    @cached_property
    def template_fields(self) -> tuple[TemplateField, ...]:
        """Its templates. The result is cached, so do not ask before its `prompt_file` is read."""
        return tuple(node_fields(self.spec, self.backups))

    @property
    def providers(self) -> list[str]:
        """The agents that it tries, in order."""
        return [each.provider for each in (self.spec, *self.backups) if each.provider]

    @property
    def lineage(self) -> list["GraphNode"]:
        """The nodes from the root down to this one."""
        if self.parent is None:
            return [self]
        return [*self.parent.lineage, self]

    @property
    def lineage_in_file(self) -> list["GraphNode"]:
        return [each for each in self.lineage if each.graph is self.graph]

    @property
    def enclosing(self) -> list["GraphNode"]:
        """This node and those whose body it is in, the innermost first. An error branch is not part of a body."""
        found = [self]
        inner = self
        while inner.parent:
            if inner.section != "branch":
                found.append(inner.parent)
            inner = inner.parent
        return found

    @property
    def enclosing_in_file(self) -> list["GraphNode"]:
        return [each for each in self.enclosing if each.graph is self.graph]

    @property
    def has_agent(self) -> bool:
        """Whether it, or any node inside it, calls an agent."""
        return any(each.spec.calls_agent for each in self.walk())

    def block(self, section: Section) -> list["GraphNode"]:
        return self.blocks.get(section, [])

    def walk(self) -> Iterator["GraphNode"]:
        """Yields this node and all those inside it."""
        yield self
        for block in self.blocks.values():
            for child in block:
                yield from child.walk()

    def encloses(self, other: "GraphNode") -> bool:
        """Whether `other` is this node or in its body, as opposed to its error branch or outside it."""
        return self in other.enclosing

    @property
    def loop(self) -> "GraphNode | None":
        """The nearest `repeat` of its file whose rounds run this node."""
        return next((each for each in self.enclosing_in_file if each.spec.repeat), None)

    @cached_property
    def awaits_signal(self) -> bool:
        """Whether this loop, if it has no `until`, needs the completion signal to end. If not, its check is enough."""
        return not self.check or any(each.spec.asks_for_signal for each in self.walk() if self.encloses(each))

    @property
    def loop_goal(self) -> str:
        """What ends its `repeat`, in words."""
        assert self.spec.repeat
        goals = []
        if self.check:
            goals.append("its check passes")
        if self.spec.repeat.until:
            goals.append(self.spec.repeat.until)
        elif self.awaits_signal:
            goals.append("the completion signal")
        return " and ".join(goals)

    @property
    def open_round_limit(self) -> str | None:
        """The template in its `repeat.max` while the file waits for inputs, and otherwise None."""
        return self.graph.open_template((*self.location, "repeat", "max"))

    @property
    def sandbox(self) -> SandboxSettings | None:
        """The sandbox that applies to it: its own, or the nearest around it."""
        for each in self.enclosing:
            if each.spec.sandbox is not None:
                return each.spec.sandbox or None  # `false` steps out of a sandbox.
        return None

    def follows(self, other: "GraphNode") -> bool:
        """Whether `other`, which is neither around nor inside this node, ends before this node starts."""
        for mine, theirs in zip(self.lineage, other.lineage, strict=False):
            if mine is not theirs:
                if mine.section == theirs.section:
                    return bool(mine.earlier & (1 << theirs.number))
                return SECTIONS.index(theirs.section) < SECTIONS.index(mine.section)
        return False


class Graph:
    """One file's nodes. A file that is used twice has two graphs."""

    def __init__(self, workflow: Workflow, document: Document, caller: GraphNode | None = None) -> None:
        """`caller` is the `uses` node that runs this file. The run's own file has none."""
        self.workflow = workflow
        self.document = document
        self.top: Graph = self
        """The graph of the run's own file."""
        self.prefix = ""
        """What the ids of its nodes start with, such as `review/` in the file that `review` uses."""
        self.has_placeholders = False
        """Whether some keys, such as `repeat.max`, read inputs that are not known yet."""
        root_id = ""
        if caller:
            self.top = caller.graph.top
            self.prefix = f"{caller.id}/"
            root_id = caller.id
        self.root = GraphNode(self, root_id, workflow.as_group(), caller, "nodes", (), 0)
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
        """The nodes by id, with those of used files and without roots. Do not ask before those files are loaded."""
        return {node.id: node for node in self.root.walk() if node is not node.graph.root}

    @cached_property
    def graphs(self) -> list["Graph"]:
        """This graph and those of the files that it uses, directly or not."""
        return [self, *(node.used for node in self.nodes.values() if node.used)]

    @cached_property
    def secrets(self) -> frozenset[str]:
        """The variables that any file of the run lists as secret."""
        return frozenset(name for each in self.top.graphs for name in each.workflow.secrets)

    def place(self, location: Location) -> str:
        """Returns `FILE:LINE` for a message."""
        problem = self.document.problem(location, "")
        return f"{problem.file}:{problem.line}"

    def open_template(self, location: Location) -> str | None:
        """Returns the first template written at `location` while the file waits for inputs, and otherwise None.

        Until the inputs are known, the model may hold only a placeholder for that key.
        """
        if not self.has_placeholders:
            return None
        written = self.document.root
        for step in location:
            written = written.get(step) if isinstance(written, dict) else None
        return next((text for _, text in strings_in(written) if is_template(text)), None)

    def _add_blocks(self, parent: GraphNode) -> None:
        for section, specs in parent.spec.blocks().items():
            location: Location = (*parent.location, section)
            if section == "branch":
                location = (*parent.location, "on_error", section)
            depth = sum(each is not each.graph.root for each in parent.lineage)
            if specs and depth > limits.GROUP_DEPTH:
                self.document.report(location, f"groups nest deeper than the limit of {limits.GROUP_DEPTH} levels")
                raise self.document.refusal()
            siblings = parent.blocks[section] = []
            for number, (node_id, spec) in enumerate(specs.items()):
                node = GraphNode(self, self.prefix + node_id, spec, parent, section, (*location, node_id), number)
                siblings.append(node)
                first = self.named.setdefault(node_id, node)
                if first is not node:
                    line, _ = self.document.position(first.location)
                    self.document.report(node.location, f"the id `{node_id}` is also on line {line}; rename one")
                self._add_blocks(node)
        if parent.spec.check:
            self._add_check(parent, parent.spec.check)

    def _add_check(self, parent: GraphNode, spec: BaseNode) -> None:
        name = "workflow.check" if parent is self.root else f"{parent.name}.check"
        node = GraphNode(self, self.prefix + name, spec, parent, "check", (*parent.location, "check"), 0)
        if self.named.setdefault(name, node) is not node:
            self.document.report(node.location, f"the node `workflow` has a check named `{name}` too; rename that node")
        blocks = {**parent.blocks, "check": [node]}
        parent.blocks = {section: blocks[section] for section in SECTIONS if section in blocks}

    def _link(self, siblings: list[GraphNode]) -> None:
        """Sets `needs` and `earlier` for the nodes of one block."""
        by_id = {node.name: node for node in siblings}
        for node in siblings:
            if node.spec.needs is None and node.number > 0:
                node.needs = [siblings[node.number - 1]]
            for index, needed in enumerate(node.spec.needs or []):
                if needed not in by_id:
                    self.document.report((*node.location, "needs", index), self._explain_need(needed, by_id))
                elif by_id[needed] not in node.needs:
                    node.needs.append(by_id[needed])
        try:
            for node in in_order(siblings):
                for need in node.needs:
                    node.earlier |= need.earlier | (1 << need.number)
        except CycleError as error:
            cycle: list[GraphNode] = error.args[1]
            culprit = next(node for node in cycle if node.spec.needs)
            chain = " needs ".join(node.name for node in reversed(cycle[-_LONGEST_CYCLE_SHOWN:]))
            fix = "a node without `needs` follows the one above it, and `needs: []` frees it"
            self.document.report((*culprit.location, "needs"), f"these nodes wait for each other: {chain}; {fix}")

    def _explain_need(self, needed: str, siblings: dict[str, GraphNode]) -> str:
        if needed in self.named:
            return f"`needs` names nodes of the same block, and `{needed}` is in another; order their groups instead"
        return f"there is no node `{needed}`; {suggest(needed, siblings)}"


def in_order(siblings: list[GraphNode]) -> list[GraphNode]:
    """Returns `siblings` in an order in which they can run."""
    return list(TopologicalSorter({node: node.needs for node in siblings}).static_order())


def sandbox_holder(node: GraphNode) -> GraphNode:
    """Returns the node that declares the sandbox in which this one runs. It must run in one."""
    sandbox = node.sandbox
    return next(each for each in reversed(node.lineage) if each.spec.sandbox is sandbox)


def containerfile_of(holder: GraphNode) -> Path | None:
    """Returns the file that `sandbox.build` names. That key gives it or its folder, relative to the key's own file."""
    sandbox = holder.spec.sandbox
    if not sandbox or not sandbox.build:
        return None
    document = holder.graph.document
    declared_in = Path(document.borrowed.get((*holder.location, "sandbox"), document).file)
    return _containerfile_at(Path(os.path.abspath(declared_in.parent / os.path.expanduser(sandbox.build))))


@cache
def _containerfile_at(path: Path) -> Path:
    """Returns `path`, or the Containerfile or Dockerfile in it if it is a folder.

    The answer is cached, so that a file which a node makes later is not chosen instead.
    """
    if not os.path.isdir(path):
        return path
    found = [file for file in (path / "Containerfile", path / "Dockerfile") if os.path.exists(file)]
    if len(found) > 1:  # A sandbox may have added one, for the next attempt to build.
        raise WorkflowError(f"`sandbox.build`: {path} has both a Containerfile and a Dockerfile; name the file")
    return found[0] if found else path / "Containerfile"


class ContainerSpec(NamedTuple):
    """The container that a `sandbox` declares."""

    engine: str
    image: str | None = None
    build: Path | None = None
    """The Containerfile to build the image from."""
    args: tuple[str, ...] = ()


def container_declared_by(holder: GraphNode) -> ContainerSpec | None:
    settings = holder.spec.sandbox
    if not settings or settings.type == "bubblewrap":
        return None
    return ContainerSpec(settings.type, settings.image, containerfile_of(holder), tuple(settings.args or ()))


def container_around(node: GraphNode) -> ContainerSpec | None:
    if not node.sandbox:
        return None
    return container_declared_by(sandbox_holder(node))

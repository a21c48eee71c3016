"""The base of every kind of node that does work of its own."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from sandrun.masking.credentials import Secrecy
from sandrun.nodes.contexts import PrepareContext, RunContext
from sandrun.process.spawn import Spawner
from sandrun.workflow.checks import Problems
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.models import BaseNode, Workflow


@dataclass(eq=False)
class Action:
    """A node's work, ready to start."""

    given: dict[str, Any]
    """What the record and --dry-run show of the work."""
    perform: Callable[[RunContext], Awaitable[Any]]
    """Returns the output, or raises a Failure, or Waiting."""


class Waiting(Exception):
    """The node cannot end in this attempt, as it needs something from outside the run. This is no failure.

    Its followers do not start and all else goes on. The groups, loops and worktrees around it then wait too, with
    no `finally` and no commit, and the next attempt runs it again.
    """


class LeafNode(BaseNode):
    """A kind must have `prepare`. It overrides the other methods, and the traits of BaseNode, where it differs."""

    def prepare(self, context: PrepareContext) -> Action:
        """Renders the node's templates into an action. It starts nothing, as --dry-run calls it too."""
        raise NotImplementedError

    async def prepare_to_run(self, context: PrepareContext, spawner: Spawner) -> Action:
        """A run calls this in place of `prepare`, so that a kind can ask this machine something first."""
        return self.prepare(context)

    def problems(self) -> Problems:
        """What makes the file invalid, each with its location from the node."""
        return iter(())

    def warnings(self, node: GraphNode, loaded: LoadedWorkflow) -> Problems:
        """What is valid but probably not what its author wants."""
        return iter(())

    def needed_program(self, workflow: Workflow) -> tuple[str, str] | None:
        """A program to look for before any node runs, and how to get it."""
        return None

    def filtered_templates(self) -> list[tuple[str, Secrecy]]:
        """The templates out of which the node may have picked a secret output, each with how likely that is."""
        return []

"""What each node is, as digests, and what it reads. Resume compares these to tell whether work still stands."""

from functools import cache
from typing import Any

from pydantic import BaseModel

from sandrun.text import digest
from sandrun.workflow.fields import Section
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.models import AgentNode
from sandrun.workflow.outline import Place
from sandrun.workflow.slots import workflow_slots
from sandrun.workflow.templates import Read

# These steer whether and for how long a node runs. A result that it has already given holds without them.
_STEERING = {
    *("needs", "when", "for_each", "max_parallel", "on_error", "repeat", "always_run", "idempotent", "description"),
    *("timeout", "idle_timeout", "completion_timeout", "stall_timeout", "worktree", "sandbox"),
}
_BLOCKS = {"nodes", "finally_", "branch"}


class Definitions:
    """`whole` asks for all of a node; without it, only for what shapes the work of one execution."""

    def __init__(self, loaded: LoadedWorkflow) -> None:
        self._loaded = loaded
        self.digest = cache(self._digest)
        self.outside_reads = cache(self._outside_reads)
        self.nodes_read = cache(self._nodes_read)
        self.has_always_run = cache(self._has_always_run)

    def _inner(self, place: Place, whole: bool) -> list[Place]:
        return [each for section, block in place.blocks.items() if whole or section != "branch" for each in block]

    def _digest(self, place: Place, whole: bool) -> str:
        node = place.node
        provider = self._loaded.workflow.providers.get(str(node.agent)) if isinstance(node, AgentNode) else None
        inner = [(each.id, each.section, self.digest(each, True)) for each in self._inner(place, whole)]
        return digest(_as_data(node, _BLOCKS if whole else _BLOCKS | _STEERING), _as_data(provider, set()), inner)

    def _reads(self, place: Place | None, *stages: str) -> set[Read]:
        slots = place.slots if place else workflow_slots(self._loaded.workflow)
        sources = [slot.source for slot in slots if not stages or slot.stage in stages]
        if place and isinstance(place.node, AgentNode) and place.node.agent in self._loaded.workflow.providers:
            sources += self._loaded.workflow.providers[place.node.agent].command
        return {read for source in sources for read in self._loaded.templates.reads(source)}

    def _outside_reads(self, place: Place, whole: bool) -> list[Read]:
        """What it reads that is neither another node's result nor its item."""
        reads = self._reads(place) if whole else self._reads(place, "work", "output")
        reads.update(*(self.outside_reads(each, True) for each in self._inner(place, whole)))
        return sorted({read[:2] for read in reads if read[0] in ("inputs", "env", "run", "index")})

    def _nodes_read(self, place: Place | None) -> frozenset[str]:
        return frozenset(read[1] for read in self._reads(place) if read[0] == "nodes")

    def _has_always_run(self, place: Place) -> bool:
        return any(each.node.always_run for each in place.walk())


def _as_data(value: Any, left_out: set[str]) -> Any:
    if isinstance(value, list):
        return [_as_data(item, set()) for item in value]
    if not isinstance(value, BaseModel):
        return value
    # Unset keys are left out, so that a later release's new keys do not make old records look edited.
    nulls = {name for name in value.model_fields_set if name.rstrip("_") in Section.kept_null}
    return {
        name: _as_data(item, left_out)
        for name, item in sorted(vars(value).items())
        if name not in left_out and (item is not None or name in nulls)
    }

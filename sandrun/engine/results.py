"""How a node ended, and how templates see that."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sandrun.errors import ErrorInfo, Failure
from sandrun.event_values import FileChange, HeadMove, Snapshot
from sandrun.events import NodeStatus, Strategy
from sandrun.execution_id import is_in_item
from sandrun.nodes.agent.stream_log import read_messages
from sandrun.nodes.leaf import Facts, Waiting
from sandrun.records.recorder import Recorder
from sandrun.workflow.values import Lazy, Namespace

NO_OUTPUT: Any = object()
"""This marks a result that has no output, since None is a valid one."""

_WHY_NOTHING = {"failed": "failed", "pending": "did not run", "waiting": "is waiting"}


@dataclass(eq=False, repr=False)
class Result:
    """How one execution ended, or how it stands so far."""

    status: NodeStatus = "pending"
    handled: Strategy | None = None
    """What has handled its failure, if anything: an `on_error` strategy, or `repeat` for a round."""
    output: Any = NO_OUTPUT
    failure: Failure | None = None
    facts: Facts = field(default_factory=Facts)
    changes: tuple[FileChange, ...] = ()
    tree: str | None = None
    move: HeadMove | None = None
    snapshot: Snapshot | None = None
    check: "Result | None" = None
    expected_files: tuple[str, ...] = ()
    items: list["Result"] | None = None
    index: int | None = None
    item: Any = None
    stamp: str = ""
    """A new stamp makes the nodes after it run again. `Reuse.kept_stamp` says when a rerun keeps the old one."""
    reused: bool = False
    blocks_resume: bool = False
    """The execution, or one inside it, has acted without ending well and must not act twice."""
    digests: dict[str, str] = field(default_factory=dict)
    """A cache of the digests of the fields that later nodes have read."""

    @property
    def error(self) -> ErrorInfo | None:
        return self.failure.info if self.failure else None

    @property
    def unhandled(self) -> Failure | None:
        return self.failure if self.handled is None else None

    def become(self, other: "Result") -> None:
        """Takes over all of `other` but its item. Others hold this result already, so it is changed in place."""
        vars(self).update(vars(other), index=self.index, item=self.item)

    def raise_unless_ended_well(self) -> None:
        """Raises its failure, or Waiting if it waits, to hand that outcome to the execution around it."""
        if self.failure:
            raise self.failure
        if self.status == "waiting":
            raise Waiting


def error_view(error: ErrorInfo | None) -> dict[str, Any] | None:
    if error is None:
        return None
    return {name: value for name, value in vars(error).items() if name not in ("hint", "source", "log")}


def node_view(node_id: str, result: Result, recorder: Recorder) -> Namespace:
    """Returns what templates read as `nodes.ID`. A large value is loaded only if one reads it."""
    facts = result.facts
    load = recorder.load
    entries: dict[str, Any] = {
        "status": result.status,
        "success": result.status == "succeeded",
        "error": error_view(result.error),
        "completed": facts.completed,
    }
    if result.index is not None:
        entries |= {"item": result.item, "index": result.index}
    if result.output is not NO_OUTPUT:
        entries["output"] = Lazy(partial(load, result.output))
    for name in ("stdout", "stderr", "exit_code", "branch", "commits", "agent"):
        value = getattr(facts, name)
        if isinstance(value, tuple):
            entries[name] = list(value)
        elif value is not None:
            entries[name] = Lazy(partial(load, value))
    if facts.stdout and (facts.agent or facts.session_id):
        entries["messages"] = Lazy(partial(read_messages, recorder, facts.stdout, facts.agent))
    if result.check:
        entries["check"] = Lazy(partial(node_view, f"{node_id}.check", result.check, recorder))
    if result.items is not None:
        entries["results"] = Lazy(partial(_item_views, node_id, result.items, recorder))
    return Namespace(entries, partial(_explain_missing, node_id, result))


def _item_views(node_id: str, items: list[Result], recorder: Recorder) -> list[Namespace]:
    return [node_view(f"{node_id}[{item.index}]", item, recorder) for item in items]


def _explain_missing(node_id: str, result: Result, name: str) -> str:
    if result.status != "succeeded":
        is_item = is_in_item(node_id)
        guard = "its `success`" if is_item else f"`nodes.{node_id.rpartition('/')[2]}.success`"
        why = _WHY_NOTHING.get(result.status, f"was {result.status}")
        return f"`{node_id}` {why}, so it has no `{name}`; check {guard} first"
    if name == "output":
        return f"the last node of `{node_id}` failed, so it has no `output`; check that node's `success` first"
    if result.items:
        return f"`{node_id}` has no `{name}`; each of its `results` has one"
    return f"`{node_id}` has no `{name}`"

"""Before another attempt: which recorded work no longer holds, and whether the attempt is allowed."""

from collections.abc import Iterator

from sandrun.engine.resuming.lost_work import lost_edits, lost_set_up
from sandrun.engine.run import Run
from sandrun.errors import NotIdempotentError, ResumeError, UsageError
from sandrun.events import Event, NodeFinished, WorkDiscarded
from sandrun.text import some, suggest
from sandrun.workflow.models import ValueNode
from sandrun.workflow.outline import Place


async def find_stale_work(run: Run, from_node: str | None) -> list[WorkDiscarded]:
    found = [*await lost_edits(run), *lost_set_up(run), *_failures_worth_another_try(run)]
    if from_node is not None:
        found.append(_from_node(run, from_node))
    return found


def _from_node(run: Run, node_id: str) -> WorkDiscarded:
    places = run.loaded.outline.places
    if (start := places.get(node_id)) is None:
        raise UsageError(f"--from: there is no node `{node_id}`; {suggest(node_id, places)}")
    again = {place.id for place in places.values() if start in place.lineage or place.follows(start)}
    keys = [key for key, record in run.history.records.items() if record.event.node in again]
    return WorkDiscarded(keys=keys, message=f"{node_id} and all that follows it run again, as --from asks")


def _failures_worth_another_try(run: Run) -> Iterator[WorkDiscarded]:
    """A handled failure is tried again if the node that failed the run reads it: else no attempt could go better."""
    history, places = run.history, run.loaded.outline.places
    if history.last_error is None:
        return
    culprit = next(
        (each.event for each in history.records.values() if each.event.path == history.last_error.node), None
    )
    if culprit is None and history.last_error.type != "TemplateError":
        return
    if culprit and culprit.node not in places:
        return
    read = _read_by(run, places[culprit.node] if culprit else None)
    where = culprit.key.removeprefix(culprit.node) if culprit else ""
    again = []
    for key, record in history.records.items():
        event = record.event
        if event.handled and event.node in read and all(each.node.idempotent for each in places[event.node].walk()):
            suffix = key.removeprefix(event.node)
            around = (history.records.get(outer) for outer in history.around(key))
            in_finished_round = any(outer and outer.event.role == "round" and outer.is_settled for outer in around)
            if (suffix.startswith(where) or where.startswith(suffix)) and not in_finished_round:
                again.append(event)
    if again:
        reader = culprit.path if culprit else "the output"
        message = f"{reader} reads these handled failures, so they run again: {some([each.path for each in again])}"
        yield WorkDiscarded(keys=[event.key for event in again], message=message)


def _read_by(run: Run, reader: Place | None) -> set[str]:
    """The nodes that it reads, directly or through `value` nodes."""
    read: set[str] = set()
    readers = [reader]
    while readers:
        for node_id in run.definitions.nodes_read(readers.pop()) - read:
            read.add(node_id)
            if isinstance((place := run.loaded.outline.places[node_id]).node, ValueNode):
                readers.append(place)
    return read


class SecondActs:
    """Listens to a rehearsal, to learn which nodes that must not act twice would."""

    def __init__(self, run: Run) -> None:
        places = run.loaded.outline.places
        self._places = places
        self._acts = {
            key: act for key, act in run.history.acts.items() if act.node in places and _must_act_once(places[act.node])
        }
        self._at_risk = {key: act for key, act in self._acts.items() if not _is_reaction(places[act.node])}

    def __bool__(self) -> bool:
        return bool(self._acts)

    def apply(self, event: Event) -> None:
        if not isinstance(event, NodeFinished):
            return
        if event.reused:
            self._at_risk.pop(event.key, None)
        elif event.key in self._acts and event.error and event.error.type == NotIdempotentError.__name__:
            self._at_risk[event.key] = self._acts[event.key]
        elif event.status == "skipped":
            suffix = event.key.removeprefix(event.node)
            inside = {place.id for place in self._places[event.node].walk()}
            for key, act in list(self._at_risk.items()):
                if act.node in inside and key.removeprefix(act.node).startswith(suffix):
                    del self._at_risk[key]

    def refuse(self, afresh: str) -> None:
        if self._at_risk:
            nodes = some([act.path for act in self._at_risk.values()])
            raise ResumeError(
                f"another attempt would repeat {nodes}, which may have acted already and is not idempotent; "
                f"check what it did, then pass --force to repeat it, or {afresh}"
            )


def _must_act_once(place: Place) -> bool:
    return not (place.node.idempotent or any(each.node.always_run for each in place.lineage))


def _is_reaction(place: Place) -> bool:
    """These answer each ending anew, so only a second answer to the same ending is a repeat."""
    return any(each.section == "finally" or _is_in_stop_branch(each) for each in place.lineage)


def _is_in_stop_branch(place: Place) -> bool:
    return place.section == "branch" and place.parent is not None and place.parent.node.strategy is None

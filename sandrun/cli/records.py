"""What the commands that read records share."""

from collections.abc import Iterable, Iterator

from sandrun.errors import RecordAccessError, UsageError
from sandrun.records.state import Attempt, RunState
from sandrun.records.store import RunFolder, Store
from sandrun.report.terminal import say
from sandrun.text import plural, suggest


def warn(message: str) -> None:
    say(f"warning: {message}", "yellow")


def read_runs(folders: Iterable[RunFolder]) -> Iterator[RunState]:
    """One damaged record does not hide the others."""
    for folder in folders:
        try:
            yield folder.read()
        except RecordAccessError as error:
            warn(str(error))


def open_attempt(name: str, number: int | None, node: str | None) -> tuple[RunFolder, RunState, Attempt | None]:
    """That attempt of that run, or its latest; None if it died before the first. Checks that `node` is in it."""
    folder = Store().find(name)
    state = folder.read()
    if state.is_torn:
        warn(f"the last line of {folder.journal} was cut short and is passed over; all before it is intact")
    if number is not None and number > len(state.attempts):
        raise UsageError(f"run {folder.id} has only {plural(len(state.attempts), 'attempt')}")
    attempt = state.attempts[(number or 0) - 1] if state.attempts else None
    known = [*attempt.started.nodes, *attempt.executions] if attempt else []
    if node is not None and node not in known:
        raise UsageError(f"run {folder.id} has no node `{node}`; {suggest(node, dict.fromkeys(known))}")
    return folder, state, attempt

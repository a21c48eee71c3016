"""What `retry` and `wait` share: their flags, and what they learn from a run's record."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from sandrun.cli.flags import duration_option
from sandrun.durations import format_duration
from sandrun.errors import ErrorInfo, Refusal, UsageError
from sandrun.events import AttemptStarted, Event, NodeActed, NodeFinished
from sandrun.harness.policy import Policy, Standing
from sandrun.records.state import RunState
from sandrun.records.store import RunFolder, Store
from sandrun.records.waits import note_wait, seconds_waited
from sandrun.report.terminal import say

_BACKOFF = 1
_MAX_BACKOFF = 300
_MAX_WAIT = 6 * 3600

BackoffOption = Annotated[
    float | None, duration_option("--backoff", "The first wait, which then doubles; 1s, or 20s in an outage.")
]
MaxBackoffOption = Annotated[
    float | None, duration_option("--max-backoff", "Where the doubling stops; 5m, or --backoff if that is longer.")
]
MaxWaitOption = Annotated[float | None, duration_option("--max-wait", "The run's waiting in all; 6h, or none.")]


def make_policy(backoff: float | None, max_backoff: float | None, max_wait: float | None, quiet: bool) -> Policy:
    if backoff == math.inf:
        raise UsageError("--backoff takes a time, such as 0 or 5s")
    if max_backoff is None:
        max_backoff = max(backoff or 0, _MAX_BACKOFF)
    elif backoff and backoff > max_backoff and not quiet:
        cut = f"--backoff {format_duration(backoff)} is cut to the --max-backoff of {format_duration(max_backoff)}"
        say(f"warning: {cut}", "yellow")
    if max_wait is None:
        max_wait = _MAX_WAIT
    if backoff is None:
        return Policy(_BACKOFF, max_backoff, max_wait)
    return Policy(backoff, max_backoff, max_wait, outage_backoff=backoff)


class _Progress:
    def __init__(self) -> None:
        self.stalled_attempts = 0
        self.acts: dict[str, NodeActed] = {}
        """Of the latest attempt, by path."""
        self._done: set[str] = set()

    def apply(self, event: Event) -> None:
        match event:
            case AttemptStarted():
                self.stalled_attempts += 1
                self.acts.clear()
            case NodeActed():
                self.acts[event.path] = event
            case NodeFinished(status="succeeded") if event.key not in self._done:
                self._done.add(event.key)
                self.stalled_attempts = 1


def read_standing(folder: RunFolder, force: bool, error: ErrorInfo | None = None) -> tuple[RunState, Standing]:
    """`error` is the last attempt's, if the caller has it; a full disk keeps it out of the record."""
    progress = _Progress()
    state = folder.read(progress.apply)
    finished = state.attempts[-1].finished if state.attempts else None
    error = error or (finished.error if finished else None)
    if finished and error and error.retry_after and not error.retry_at:  # As in the first records.
        error = replace(error, retry_at=finished.time + error.retry_after)
    act = progress.acts.get(error.node or "") if error else None
    return state, Standing(
        attempt=len(state.attempts),
        error=error,
        is_counted=state.counts_last_attempt,
        counted_attempts=state.counted_attempts,
        stalled_attempts=progress.stalled_attempts,
        waited=seconds_waited(folder),
        refusal=None if force else _sure_refusal(state, act),
    )


def _sure_refusal(state: RunState, failed_act: NodeActed | None) -> str | None:
    """Goes by the file as it is now. What else is wrong with that, the next attempt will say."""
    from sandrun.engine.planning.preflight import load_checked
    from sandrun.engine.planning.preparation import inline_workflow_of
    from sandrun.engine.resuming.acts import is_reaction, must_act_once, second_act_refusal
    from sandrun.workflow.options import Overrides

    file, inline = Path(state.created.file), inline_workflow_of(state)
    if not (inline or file.is_file()):  # A pipe can be read only once.
        return None
    with suppress(Refusal):
        inputs = state.attempts[-1].started.inputs if state.attempts else {}
        loaded = load_checked(file, Overrides(), is_to_run=False, inline=inline).with_inputs(inputs)
        if state.counted_attempts >= (most := loaded.workflow.max_attempts):
            return f"run {state.created.run_id} has used its max_attempts of {most}; raise that, or pass --force"
        node = loaded.graph.nodes.get(failed_act.node) if failed_act else None
        if failed_act and node and must_act_once(node) and not is_reaction(node):
            return str(second_act_refusal([failed_act.path], "start afresh"))
    return None


class StoredRecords:
    """The records, as the retry loop sees them."""

    def __init__(self, force: bool) -> None:
        self._force = force

    def standing(self, run_id: str, error: ErrorInfo | None) -> Standing:
        return read_standing(Store().folder(run_id), self._force, error)[1]

    def note_wait(self, run_id: str, began: float, seconds: float) -> None:
        note_wait(Store().folder(run_id), began, seconds)

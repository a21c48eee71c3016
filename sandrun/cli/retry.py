"""`retry` and `wait`: the commands that sleep between the attempts of a run.

The harness decides how long to sleep. It shares no code with the engine, so this module reads the records for it.
"""

import codecs
import math
import os
import re
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sandrun.cli.exits import FAILED, SECRETS, SUCCEEDED, WAITING, ending_signals, printing_result
from sandrun.cli.flags import (
    PROMPT_INPUT,
    FileOrPromptArgument,
    PromptFlags,
    ResumeFlag,
    RunFlags,
    duration_option,
    with_run_flags,
)
from sandrun.cli.stop import Stoppable
from sandrun.durations import format_duration
from sandrun.errors import ErrorInfo, UsageError
from sandrun.events import AttemptStarted, Event, NodeActed, NodeFinished
from sandrun.harness.loop import Commands, Harness, Sleeper
from sandrun.harness.policy import GiveUp, Policy, Retries, RunProgress
from sandrun.outlets import OUTLETS
from sandrun.records.side_files import record_wait, seconds_waited
from sandrun.records.state import RunState
from sandrun.records.store import RunFolder, Store, directory_tag
from sandrun.report.github import report_result
from sandrun.report.questions import format_waiting
from sandrun.report.result import refusal_json
from sandrun.report.summary import put_json, put_run_output
from sandrun.report.terminal import can_draw, never_waiting, on_github_actions, put, say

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


@with_run_flags
def retry(
    file: FileOrPromptArgument = None,
    *,
    task: PromptFlags,
    resume: ResumeFlag = False,
    max_retries: Annotated[
        int | None,
        Option(min=0, metavar="N", help="Attempts after the first; 3, and 5 in each outage. A known limit uses none."),
    ] = None,
    backoff: BackoffOption = None,
    max_backoff: MaxBackoffOption = None,
    max_wait: MaxWaitOption = None,
    flags: RunFlags,
) -> int:
    """Run a workflow or a single task, and resume it after each failure.

    \b
    Examples:
      sandrun retry fix.yaml --max-retries 5 --backoff 30s
      sandrun retry backlog.yaml --max-wait 10h
      git diff | sandrun retry -p "Review this change" -i diff=@-
    """
    if flags.dry_run:
        from sandrun.cli.run import run

        return run(file=file, resume=resume, **vars(task), **vars(flags))
    task.require_to_suit(file)
    if str(flags.events) in ("/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"):
        raise UsageError("--events: `retry` reads each attempt's result from stdout, so use /dev/stderr or a file")
    policy = make_policy(backoff, max_backoff, max_wait, flags.quiet)
    sleeper = Sleeper("retry", flags.quiet, flags.plain, flags.heartbeat)
    harness = Harness(policy, Retries(max_retries), sleeper, StoredRecords(flags.force), keeps_json=flags.json)
    for_runner = replace(flags, json=False, plain=flags.plain or not can_draw())
    if any(each.partition("=")[2] == "@-" for each in flags.input or ()):
        harness.keep_stdin()
    harness.begin(_commands(file, task, for_runner, resume))
    suspend_child_too(harness.pass_on)
    stoppable = Stoppable(lambda: sleeper.received, harness.wake_child)
    harness.follow_run_id(lambda run_id: stoppable.listen(Store().folder(run_id)))
    with catching_signals(sleeper, harness.pass_on):
        last = harness.run()
    if sleeper.received:
        last = replace(last, returncode=-sleeper.received)
    result = last.result or _lost_result(last.returncode)
    if on_github_actions():
        report_result(result)
    with printing_result(last.returncode):
        if flags.json and last.result:
            put(codecs.iterdecode(harness.printed.chunks(), "utf-8", "surrogateescape"))
        elif flags.json:
            put_json(result)
        elif last.result and last.returncode == SUCCEEDED:
            _put_output(last.result["run_id"])
    return last.returncode


def _commands(file: Path | None, task: PromptFlags, flags: RunFlags, resume: bool) -> Commands:
    """Returns the arguments for the harness's first attempt, a `run`, and for its later ones, each a `resume`."""
    commands = Commands(first=[*flags.as_arguments(), *task.as_arguments()], later=flags.as_arguments())
    if resume:
        commands.first.append("--resume")
    if task.prompt:  # The record lacks a prompt that holds a secret, as it does any such input.
        text = re.sub("^@", "@@", task.prompt[0])
        commands.later.append(f"--input={PROMPT_INPUT}={text}")
    else:
        commands.first.extend(["--", str(file)])
    return commands


def _put_output(run_id: str) -> None:
    """Prints the run's output from its record, as `run` does."""
    folder = Store().folder(run_id)
    put_run_output(folder.read(), folder.path)


def _lost_result(returncode: int) -> dict[str, Any]:
    """Returns the JSON result of a runner that ended without printing one."""
    how = f"exited with code {returncode}"
    if returncode < 0:
        how = f"was ended by signal {-returncode}"
    return refusal_json(ErrorInfo("InternalError", f"the runner {how} before it gave a result"), "crashed")


def wait(
    run: Annotated[str, Argument(metavar="RUN|FILE", help="A run's id, `last`, or a workflow file.")],
    input: Annotated[
        list[str] | None,
        Option("--input", "-i", metavar="NAME=VALUE", help="With FILE, an input as `run` was given it."),
    ] = None,
    backoff: BackoffOption = None,
    max_backoff: MaxBackoffOption = None,
    max_wait: MaxWaitOption = None,
    force: Annotated[bool, Option("--force", help="The next attempt will be given --force.")] = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print only why it gives up.")] = False,
    plain: Annotated[bool, Option("--plain", help="Plain lines, even on a terminal.")] = False,
) -> int:
    """Sleep until a failed run is worth another attempt. Exit 1 at once if none can help, 3 if it needs an answer.

    \b
    Examples:
      until sandrun run fix.yaml --resume; do [ $? = 1 ] && sandrun wait last || exit 1; done
      sandrun wait fix.yaml -i issue=42 --max-wait 10h
    """
    policy = make_policy(backoff, max_backoff, max_wait, quiet)
    folder = _find_run_to_wait_for(run, input or [])
    sleeper = Sleeper("wait", quiet, plain)
    Stoppable(lambda: sleeper.received).listen(folder)
    state, progress = read_progress(folder, force)
    if state.status == "waiting":
        return _exit_code_when_waiting(state)
    with catching_signals(sleeper):
        decision = _needs_no_attempt(state) or policy.decide(progress, progress.counted_attempts, time.time())
        if not isinstance(decision, GiveUp):
            began = time.time()
            seconds = sleeper.sleep(decision, f"attempt {progress.attempt + 1} of run {folder.id}")
            record_wait(folder.path, began, seconds)
            if not sleeper.received:
                # Had someone else finished the run meanwhile, `run --resume` would start it all again.
                decision = _needs_no_attempt(folder.read()) or decision
        if isinstance(decision, GiveUp):
            sleeper.give_up(decision.reason)
    if sleeper.received:
        return -sleeper.received
    return FAILED if isinstance(decision, GiveUp) else SUCCEEDED


def _exit_code_when_waiting(state: RunState) -> int:
    """Returns the exit code of `wait` for a run that waits at a question: success if an answer has been given.

    It does not sleep, as time brings no answer. With none given, it prints the open questions.
    """
    if state.choices_given:
        return SUCCEEDED
    say(format_waiting(state, state.attempts[-1]))
    return WAITING


def _find_run_to_wait_for(name: str, assignments: list[str]) -> RunFolder:
    if name != "last" and (not name.isalnum() or Path(name).is_file()):
        from sandrun.attempt.continuing import find_run

        return find_run(Path(name), assignments, os.environ, Path.cwd(), SECRETS)
    if assignments:
        raise UsageError("-i goes with a workflow file, whose run it helps to find; a run's id needs none")
    store = Store()
    if name == "last":
        # The loop may have resumed an old run, with newer ones of other files since.
        here = set(store.newest_first(directory_tag(os.getcwd())))
        for _, folder in store.by_last_activity():
            if folder in here:
                return folder
    return store.find(name, only_nearby=True)


def _needs_no_attempt(state: RunState) -> GiveUp | None:
    if state.status == "succeeded":
        return GiveUp(f"run {state.created.run_id} has succeeded")
    if state.status == "running":
        several = "with several loops in one folder, give each `wait` its FILE and -i"
        return GiveUp(f"run {state.created.run_id} is still running; {several}")
    return None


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


class _StallCounter:
    """Counts the attempts since a node last succeeded for the first time."""

    def __init__(self) -> None:
        self.stalled_attempts = 0
        self.acts: dict[str, NodeActed] = {}
        """The nodes that have acted in the latest attempt, by path."""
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


def read_progress(folder: RunFolder, force: bool, error: ErrorInfo | None = None) -> tuple[RunState, RunProgress]:
    """Reads a run's state, and the facts from which the harness decides whether and when to try again.

    `error` is the last attempt's, if the caller has it; a full disk keeps it out of the record. With `force`, the next
    attempt gets `--force`, so no refusal is foreseen.
    """
    counter = _StallCounter()
    state = folder.read(counter.apply)
    finished = state.attempts[-1].finished if state.attempts else None
    if finished:
        error = error or finished.error
        if error and error.retry_after and not error.retry_at:  # The first records have only `retry_after`.
            error = replace(error, retry_at=finished.time + error.retry_after)
    refusal = None
    if not force:
        # This loads the engine, which `retry` does not need as long as its attempts succeed.
        from sandrun.cli.recorded_workflow import foreseen_refusal

        failed_act = counter.acts.get(error.node or "") if error else None
        refusal = foreseen_refusal(state, failed_act)
    return state, RunProgress(
        attempt=len(state.attempts),
        error=error,
        is_counted=state.counts_last_attempt,
        counted_attempts=state.counted_attempts,
        stalled_attempts=counter.stalled_attempts,
        waited=seconds_waited(folder.path),
        refusal=refusal,
    )


class StoredRecords:
    """Reads and writes a run's record for the retry loop."""

    def __init__(self, force: bool) -> None:
        self._force = force

    def progress_of(self, run_id: str, error: ErrorInfo | None) -> RunProgress:
        return read_progress(Store().folder(run_id), self._force, error)[1]

    def record_wait(self, run_id: str, began: float, seconds: float) -> None:
        record_wait(Store().folder(run_id).path, began, seconds)


@contextmanager
def catching_signals(sleeper: Sleeper, pass_on: Callable[[int], None] = lambda _: None) -> Iterator[None]:
    """Inside it, a signal that tells us to end is recorded in `sleeper`, and wakes it."""

    def record_signal(number: int, _: object) -> None:
        sleeper.received = sleeper.received or number
        OUTLETS.note_interruption()
        pass_on(number)

    signal.set_wakeup_fd(sleeper.wakeup)
    caught = ending_signals()
    for number in caught:
        signal.signal(number, record_signal)
    with never_waiting():
        yield
    for number in caught:
        signal.signal(number, signal.SIG_DFL)


def suspend_child_too(pass_on: Callable[[int], None]) -> None:
    """Makes Ctrl-Z suspend the harness's child along with this process, and `fg` wake both.

    The child is sent SIGSTOP: Ctrl-Z does not reach its session, where SIGTSTP would be ignored as well.
    """

    def suspend(*_: object) -> None:
        pass_on(signal.SIGSTOP)
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, suspend)
        pass_on(signal.SIGCONT)

    if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
        signal.signal(signal.SIGTSTP, suspend)

import os
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sandrun.cli.exits import FAILED, SECRETS, SUCCEEDED, WAITING
from sandrun.cli.harness_signals import catching_signals
from sandrun.cli.standing import BackoffOption, MaxBackoffOption, MaxWaitOption, make_policy, read_standing
from sandrun.cli.stoppable import Stoppable
from sandrun.errors import UsageError
from sandrun.harness.pausing import Sleeper
from sandrun.harness.policy import GiveUp
from sandrun.records.catalogue import directory_mark
from sandrun.records.state import RunState
from sandrun.records.store import RunFolder, Store
from sandrun.records.waits import note_wait
from sandrun.report.questions import format_waiting
from sandrun.report.terminal import say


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
    folder = _find(run, input or [])
    sleeper = Sleeper("wait", quiet, plain)
    Stoppable(lambda: sleeper.received).attend(folder)
    state, standing = read_standing(folder, force)
    if state.status == "waiting":
        return _wait_for_answer(state)
    with catching_signals(sleeper):
        outcome = _needs_no_attempt(state) or policy.decide(standing, standing.counted_attempts, time.time())
        if not isinstance(outcome, GiveUp):
            began = time.time()
            note_wait(folder, began, sleeper.sleep(outcome, f"attempt {standing.attempt + 1} of run {folder.id}"))
            # Had someone else finished the run meanwhile, `run --resume` would start it all again.
            outcome = (not sleeper.received and _needs_no_attempt(folder.read())) or outcome
        if isinstance(outcome, GiveUp):
            sleeper.give_up(outcome.reason)
    return -sleeper.received if sleeper.received else FAILED if isinstance(outcome, GiveUp) else SUCCEEDED


def _wait_for_answer(state: RunState) -> int:
    """Time brings no answer. Once there is one, the next attempt can start at once."""
    if state.choices_given:
        return SUCCEEDED
    say(format_waiting(state, state.attempts[-1]))
    return WAITING


def _find(name: str, assignments: list[str]) -> RunFolder:
    if name != "last" and (not name.isalnum() or Path(name).is_file()):
        from sandrun.engine.planning.preparation import find_run

        return find_run(Path(name), assignments, os.environ, Path.cwd(), SECRETS)
    if assignments:
        raise UsageError("-i goes with a workflow file, whose run it helps to find; a run's id needs none")
    store = Store()
    if name == "last":
        # The loop may have resumed an old run, with newer ones of other files since.
        here = set(store.newest_first(directory_mark(os.getcwd())))
        if latest := next((folder for _, folder in store.by_last_activity() if folder in here), None):
            return latest
    return store.find(name, only_nearby=True)


def _needs_no_attempt(state: RunState) -> GiveUp | None:
    if state.status == "succeeded":
        return GiveUp(f"run {state.created.run_id} has succeeded")
    if state.status == "running":
        several = "with several loops in one folder, give each `wait` its FILE and -i"
        return GiveUp(f"run {state.created.run_id} is still running; {several}")
    return None

"""What `run` and `resume` share: from flags to a request, and from a prepared attempt to an exit code."""

import gc
import os
from contextlib import ExitStack
from dataclasses import asdict

from sandrun.cli.exits import FAILED, SECRETS, SUCCEEDED, printing_result
from sandrun.cli.flags import RunFlags
from sandrun.engine.attempt import run_attempt
from sandrun.engine.context import AttemptOptions
from sandrun.engine.planning.preflight import missing_programs, workflow_warnings
from sandrun.engine.planning.preparation import AttemptRequest, Preparation
from sandrun.errors import UsageError
from sandrun.events import FORMAT
from sandrun.process.spawn import Spawner
from sandrun.report.live.progress import Verbosity
from sandrun.report.live.watching import watching
from sandrun.report.result import put_json, put_run_output, result_json, warn_of_masks
from sandrun.report.summary import say_summary
from sandrun.report.terminal import can_draw, on_github_actions, say
from sandrun.workflow.settings import Overrides


def make_request(flags: RunFlags, from_node: str | None = None, retries_failed: bool = False) -> AttemptRequest:
    if flags.quiet and flags.verbose:
        raise UsageError("-q and -v do not go together")
    if str(flags.events) == "-":
        raise UsageError("--events takes a path; stdout carries only the result, so use /dev/stderr or a file")
    return AttemptRequest(
        assignments=flags.input or [],
        overrides=Overrides(
            agent=flags.agent,
            model=flags.model,
            timeout=flags.timeout,
            idle_timeout=flags.idle_timeout,
            completion_timeout=flags.completion_timeout,
            stall_timeout=flags.stall_timeout,
            max_parallel=flags.max_parallel,
        ),
        options=AttemptOptions(
            flags.keep_going,
            flags.force,
            flags.last_attempt,
            shows_output=flags.verbose or _draws(flags),
            accepts_changes=flags.accept_changes,
            heeds_breaker=not flags.no_breaker,
            retries_failed=retries_failed,
        ),
        events_file=flags.events and flags.events.absolute(),
        from_node=from_node,
        wants_whole_result=flags.json,
        lifeline=flags.lifeline,
    )


def _draws(flags: RunFlags) -> bool:
    """Events that are sent to the terminal too would be drawn over."""
    shares_terminal = flags.events is not None and flags.events.is_char_device()
    return can_draw() and not (flags.plain or flags.quiet or shares_terminal)


def carry_out(preparation: Preparation, flags: RunFlags, spawner: Spawner, held: ExitStack) -> int:
    if flags.dry_run:
        return _print_plan(preparation, flags)
    # All that is loaded by now stays to the end, so the collector need never look at it.
    gc.freeze()
    gc.set_threshold(5_000)
    verbosity: Verbosity = "quiet" if flags.quiet else "verbose" if flags.verbose else "normal"
    with watching(preparation.loaded.graph, verbosity, _draws(flags), flags.heartbeat) as watcher:
        outcome = run_attempt(preparation, spawner, watcher, held)
    state, folder = outcome.state, outcome.folder.path
    say_summary(state, verbosity)
    if on_github_actions() and flags.lifeline is None:  # The harness reports only its last attempt.
        from sandrun.report.github import report_result

        report_result(result_json(state, state.attempts[-1], folder))
    code = -outcome.signal if outcome.signal else SUCCEEDED if state.status == "succeeded" else FAILED
    finished = state.attempts[-1].finished
    output = finished and (finished.output_file or finished.output)
    with printing_result(code):
        if flags.json:
            put_json(result := result_json(state, state.attempts[-1], folder), folder)
            # Of this result, the harness may print only the output.
            warn_of_masks(result if flags.lifeline is None else output, folder)
        else:
            put_run_output(state, folder)
            warn_of_masks(output, folder)
    return code


def _print_plan(preparation: Preparation, flags: RunFlags) -> int:
    from sandrun.engine.planning.dry_run import plan_run
    from sandrun.report.plans import put_plan

    loaded, plan = preparation.loaded, plan_run(preparation)
    missing = missing_programs(loaded, {**os.environ, **preparation.env}, lambda _: False)
    for problem in (*missing, *workflow_warnings(loaded, checks_timeout=flags.timeout is None)):
        say(SECRETS.mask_text(f"warning: {problem}"), "yellow")
    if flags.json:
        put_json({"format": FORMAT, "workflow": loaded.name, "status": "dry-run", "plan": list(map(asdict, plan))})
    else:
        put_plan(loaded.workflow.description, plan)
    return SUCCEEDED

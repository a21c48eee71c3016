"""One attempt from the top: load the workflow, check it, run it and report.

This is also where the features that a plain run does not need are loaded: the live view, the JSON result, GitHub's
annotations, a person at the terminal and the plans of a dry run.
"""

import asyncio
import gc
import os
import select
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sandrun.attempt.preflight import load_checked, missing_programs, workflow_warnings
from sandrun.attempt.preparation import AttemptRequest, Preparation, prepare_run
from sandrun.attempt.runner import AttemptRunner
from sandrun.cli.exits import FAILED, SECRETS, SUCCEEDED, WAITING, ending_signals, printing_result
from sandrun.cli.flags import PromptFlags, RunFlags
from sandrun.cli.stop import Stoppable
from sandrun.engine.context import AttemptOptions
from sandrun.errors import ResumeError, UsageError
from sandrun.events import RESULT_FORMAT
from sandrun.outlets import OUTLETS
from sandrun.process.loop import run_loop
from sandrun.process.spawn import Spawner
from sandrun.records.side_files import Person
from sandrun.records.store import Store
from sandrun.report.progress import Display, Heartbeat, watching
from sandrun.report.summary import put_json, put_run_output, say_summary, warn_of_masks
from sandrun.report.terminal import STDERR, Verbosity, can_draw, on_github_actions, put_text, say
from sandrun.workflow.graph import Graph
from sandrun.workflow.inputs import read_assignments
from sandrun.workflow.options import Overrides

if TYPE_CHECKING:
    from sandrun.resume.plan import ResumePlan

_NO_PLUGINS = "PYDANTIC_DISABLE_PLUGINS"


def start_run(
    file: Path | None, task: PromptFlags, flags: RunFlags, resume: bool, planned_retries: int, spawner: Spawner
) -> int:
    """Carries out `sandrun run`, and returns the exit code. `cli/run.py` explains `planned_retries`."""
    request = _make_request(flags)
    if file:
        with _without_pydantic_plugins():
            loaded = load_checked(file, request.overrides)
    else:
        from sandrun.cli.one_liner import load_task

        loaded, request = load_task(task, request)
    with ExitStack() as held:
        if resume:
            from sandrun.attempt.continuing import prepare_latest

            preparation = prepare_latest(loaded, request, Path.cwd(), SECRETS, held)
        else:
            preparation = prepare_run(loaded, request, Path.cwd(), SECRETS)
        preparation.note_if_cut_short(planned_retries)
        return _carry_out(preparation, flags, spawner, held)


@contextmanager
def _without_pydantic_plugins() -> Iterator[None]:
    """Turns Pydantic's plugins off, which spares it a search through every installed package.

    The variable that does so is removed afterwards, as the nodes must not inherit it.
    """
    if _NO_PLUGINS in os.environ:
        yield
        return
    os.environ[_NO_PLUGINS] = "1"
    try:
        yield
    finally:
        del os.environ[_NO_PLUGINS]


def resume_run(
    name: str, flags: RunFlags, from_node: str | None, failed: bool, same_inputs: bool, spawner: Spawner
) -> int:
    """Carries out `sandrun resume` in the run's own directory, and returns the exit code."""
    from sandrun.attempt.continuing import claim_run, prepare_resume

    request = _make_request(flags, from_node, failed)
    store = Store()
    with ExitStack() as held:
        past = claim_run(store, name, request, held)
        directory = past.state.created.directory
        try:
            os.chdir(directory)
        except OSError as error:
            raise ResumeError(f"run {past.claim.folder.id} ran in {directory}: {error.strerror}") from None
        return _carry_out(prepare_resume(store, past, request, Path.cwd(), SECRETS, same_inputs), flags, spawner, held)


def _carry_out(preparation: Preparation, flags: RunFlags, spawner: Spawner, held: ExitStack) -> int:
    """Runs and reports the attempt, or for `--dry-run` prints its plan. Returns the exit code."""
    if flags.dry_run and preparation.past:
        return _print_resume_plan(AttemptRunner(preparation, spawner, lambda _: None, held), flags)
    if flags.dry_run:
        return _print_plan(preparation, flags)
    # All that is loaded by now stays to the end, so the collector need never look at it.
    gc.freeze()
    gc.set_threshold(5_000)
    verbosity = _verbosity(flags)
    with watching(_display(preparation.loaded.graph, flags), verbosity) as listener:
        runner = AttemptRunner(preparation, spawner, listener, held)
        listen_for_stop = _stop_listener(runner, flags)
        if runner.past:  # The checks before a resume may take a while, and its run has a record already.
            listen_for_stop()
        run_loop(_check_and_run(runner, listen_for_stop, flags.lifeline))
    say_summary(runner.state, verbosity)
    return _report_result(runner, flags)


def _verbosity(flags: RunFlags) -> Verbosity:
    if flags.quiet:
        return "quiet"
    if flags.verbose:
        return "verbose"
    return "normal"


def _display(graph: Graph, flags: RunFlags) -> Display | None:
    """Returns what shows that the run is alive between its progress lines."""
    if flags.quiet:
        return None
    if _draws(flags):
        from sandrun.report.live_view import LiveView

        return LiveView(graph)
    return Heartbeat(graph, flags.heartbeat)


def _stop_listener(runner: AttemptRunner, flags: RunFlags) -> Callable[[], None]:
    """Returns a function that has the runner take the requests of `sandrun stop`, once its run has a record."""
    stoppable = Stoppable(lambda: runner.signal)
    folder = runner.preparation.folder
    lifeline = flags.lifeline

    def listen() -> None:
        stoppable.listen(folder, lifeline)
        if lifeline is not None:
            with suppress(OSError):  # The harness has died, which `interrupting` sees to.
                os.write(lifeline, f"{folder.id}\n".encode())

    def forget_frame(*_: object) -> None:
        # After Ctrl-Z the shell has printed below the last frame, so that is no longer ours to erase.
        # `sandrun stop` also causes a SIGCONT. If the run was not suspended then, the frame is still ours.
        if not (lifeline is None and stoppable.is_asked and can_draw()):
            STDERR.footer = ()

    if _draws(flags):
        signal.signal(signal.SIGCONT, forget_frame)
    return listen


async def _check_and_run(runner: AttemptRunner, listen_for_stop: Callable[[], None], lifeline: int | None) -> None:
    async with runner.cleanup:
        await runner.check()
        with interrupting(runner, lifeline):
            await runner.run(on_new_record=listen_for_stop)


def _report_result(runner: AttemptRunner, flags: RunFlags) -> int:
    """Prints the run's output or its JSON result, and returns the exit code."""
    state = runner.state
    folder = runner.preparation.folder.path
    if on_github_actions() and flags.lifeline is None:  # The harness reports only its last attempt.
        from sandrun.report.github import report_result

        report_result(_result_json(runner))
    code = _exit_code(runner)
    finished = state.attempts[-1].finished
    output = finished and (finished.output_file or finished.output)
    with printing_result(code):
        if not flags.json:
            put_run_output(state, folder)
            warn_of_masks(output, folder)
        elif flags.lifeline is None:
            result = _result_json(runner)
            put_json(result, folder)
            warn_of_masks(result, folder)
        else:
            result = _result_json(runner)
            put_json(_without_outputs(result))  # The harness reads only this line, as outputs may be of any size.
            put_json(result, folder)
            warn_of_masks(output, folder)  # Of this result, the harness may print only the output.
    return code


def _exit_code(runner: AttemptRunner) -> int:
    if runner.signal:
        return -runner.signal
    return {"succeeded": SUCCEEDED, "waiting": WAITING}.get(runner.state.status, FAILED)


def _result_json(runner: AttemptRunner) -> dict[str, Any]:
    from sandrun.report.result import result_json

    return result_json(runner.state, runner.state.attempts[-1], runner.preparation.folder.path)


def _without_outputs(entry: dict[str, Any]) -> dict[str, Any]:
    """Returns a result, or a node in it, with None for its own output and for those of all inside it."""
    small = entry | {"output": None}
    for key in ("nodes", "runs"):
        if key in entry:
            small[key] = {name: _without_outputs(inner) for name, inner in entry[key].items()}
    return small


def _print_plan(preparation: Preparation, flags: RunFlags) -> int:
    from sandrun.attempt.dry_run import plan_run
    from sandrun.cli.one_liner import as_workflow_file
    from sandrun.report.plans import put_plan

    loaded = preparation.loaded
    plan = plan_run(preparation)
    missing = missing_programs(loaded, preparation.scope.whole_env)
    warnings = workflow_warnings(loaded, preparation.request.env, checks_timeout=flags.timeout is None)
    for problem in (*missing, *warnings):
        say(SECRETS.mask_text(f"warning: {problem}"), "yellow")
    result = _dry_run_json(loaded.name, list(map(asdict, plan)))
    if loaded.inline:
        result["yaml"] = as_workflow_file(loaded.inline, preparation.inputs)
    if flags.json:
        put_json(result)
    elif loaded.inline:
        put_text(result["yaml"].rstrip("\n"))
    else:
        put_plan(loaded.workflow.description, plan)
    return SUCCEEDED


def _print_resume_plan(runner: AttemptRunner, flags: RunFlags) -> int:
    """Prints what a resume would reuse and run again. If the resume would be refused, it raises that refusal."""
    from sandrun.attempt.dry_run import plan_run
    from sandrun.report.plans import put_resume_plan

    async def plan_resume() -> "ResumePlan":
        async with runner.cleanup:
            return await runner.plan_resume(is_shown=True)

    resume = run_loop(plan_resume())
    loaded = runner.preparation.loaded
    executions = SECRETS.mask(resume.as_rows(loaded.graph))
    if not flags.json:
        put_resume_plan(executions)
    if resume.refusal:
        raise resume.refusal
    if flags.json:
        plan = list(map(asdict, plan_run(runner.preparation)))
        put_json(_dry_run_json(loaded.name, plan) | {"executions": executions})
    return SUCCEEDED


def _dry_run_json(workflow: str, plan: list[dict[str, Any]]) -> dict[str, Any]:
    return {"format": RESULT_FORMAT, "workflow": workflow, "status": "dry-run", "plan": plan}


def _make_request(flags: RunFlags, from_node: str | None = None, retries_failed: bool = False) -> AttemptRequest:
    if flags.quiet and flags.verbose:
        raise UsageError("-q and -v do not go together")
    if str(flags.events) == "-":
        raise UsageError("--events takes a path; stdout carries only the result, so use /dev/stderr or a file")
    return AttemptRequest(
        inputs=read_assignments(flags.input or []),
        env=dict(os.environ),
        overrides=Overrides(**{name: getattr(flags, name) for name in Overrides._fields}),
        options=AttemptOptions(
            flags.keep_going,
            flags.force,
            flags.last_attempt,
            shows_output=flags.verbose or _draws(flags),
            shows_results=flags.verbose,
            accepts_changes=flags.accept_changes,
            heeds_breaker=not flags.no_breaker,
            retries_failed=retries_failed,
            person=_person(flags),
        ),
        events_file=flags.events and flags.events.absolute(),
        from_node=from_node,
        wants_whole_result=flags.json,
    )


def _person(flags: RunFlags) -> Person | None:
    """Returns who can answer a question on the spot. `retry` is for runs that are left alone, so it never asks."""
    if flags.lifeline is not None or on_github_actions() or not os.isatty(0):
        return None
    from sandrun.cli.answer import PersonAtTerminal

    return PersonAtTerminal()


def _draws(flags: RunFlags) -> bool:
    """Tells whether to draw the live view. Events that are sent to the terminal too would be drawn over."""
    shares_terminal = flags.events is not None and flags.events.is_char_device()
    return can_draw() and not (flags.plain or flags.quiet or shares_terminal)


@contextmanager
def interrupting(runner: AttemptRunner, lifeline: int | None) -> Iterator[None]:
    """Inside it, a first signal interrupts the attempt, and a second hurries its end.

    `lifeline` is a socket from the harness. It closes if the harness dies, which counts as SIGTERM.
    """

    def receive(number: signal.Signals) -> None:
        if runner.signal is None:
            OUTLETS.note_interruption()
            runner.interrupt(number)
        elif number != signal.SIGHUP:  # A closing terminal and its shell each send one.
            runner.hurry()

    def lose_harness(lifeline: int) -> None:
        loop.remove_reader(lifeline)
        if runner.signal is None:
            receive(signal.SIGTERM)

    if lifeline is not None and select.select([lifeline], [], [], 0)[0]:
        signal.raise_signal(signal.SIGTERM)  # It died while we got ready. Nothing is recorded, so nothing needs ending.
    loop = asyncio.get_running_loop()
    caught = ending_signals()
    for number in caught:
        loop.add_signal_handler(number, receive, number)
    if lifeline is not None:
        loop.add_reader(lifeline, lose_harness, lifeline)
    try:
        yield
    finally:
        if lifeline is not None:
            loop.remove_reader(lifeline)
        for number in caught:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

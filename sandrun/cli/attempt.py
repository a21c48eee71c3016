"""A run from the top: load, check, run, report."""

import gc
import os
import signal
from contextlib import ExitStack, suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sandrun.cli.exits import FAILED, SECRETS, SUCCEEDED, WAITING, printing_result
from sandrun.cli.flags import PromptFlags, RunFlags
from sandrun.cli.interrupts import interrupting
from sandrun.cli.stoppable import Stoppable
from sandrun.engine.attempt import AttemptRunner
from sandrun.engine.context import AttemptOptions
from sandrun.engine.planning.preflight import load_checked, missing_programs, workflow_warnings
from sandrun.engine.planning.preparation import AttemptRequest, Preparation, claim_run, prepare_resume, prepare_run
from sandrun.errors import ResumeError, UsageError
from sandrun.events import RESULT_FORMAT
from sandrun.process.loop import run_loop
from sandrun.process.spawn import Spawner
from sandrun.records.answers import Person
from sandrun.records.store import Store
from sandrun.report.github import report_result
from sandrun.report.live.progress import Verbosity
from sandrun.report.live.watching import watching
from sandrun.report.result import put_json, put_run_output, result_json, warn_of_masks
from sandrun.report.summary import say_summary
from sandrun.report.terminal import STDERR, can_draw, on_github_actions, put_text, say
from sandrun.workflow.inputs import read_assignments
from sandrun.workflow.options import Overrides

if TYPE_CHECKING:
    from sandrun.engine.resuming.plan import ResumePlan


def start_run(
    file: Path | None, task: PromptFlags, flags: RunFlags, resume: bool, planned_retries: int, spawner: Spawner
) -> int:
    request = _make_request(flags)
    if file:
        loaded = load_checked(file, request.overrides)
    else:
        from sandrun.cli.one_liner import load_task

        loaded, request = load_task(task, request)
    with ExitStack() as held:
        preparation = prepare_run(loaded, request, Path.cwd(), SECRETS, resume, held)
        preparation.note_if_cut_short(planned_retries)
        return _carry_out(preparation, flags, spawner, held)


def resume_run(
    name: str, flags: RunFlags, from_node: str | None, failed: bool, same_inputs: bool, spawner: Spawner
) -> int:
    request, store = _make_request(flags, from_node, failed), Store()
    with ExitStack() as held:
        past = claim_run(store, name, request, held)
        try:
            os.chdir(directory := past.state.created.directory)
        except OSError as error:
            raise ResumeError(f"run {past.claim.folder.id} ran in {directory}: {error.strerror}") from None
        return _carry_out(prepare_resume(store, past, request, Path.cwd(), SECRETS, same_inputs), flags, spawner, held)


def _carry_out(preparation: Preparation, flags: RunFlags, spawner: Spawner, held: ExitStack) -> int:
    if flags.dry_run and preparation.past:
        return _print_resume_plan(AttemptRunner(preparation, spawner, lambda _: None, held), flags)
    if flags.dry_run:
        return _print_plan(preparation, flags)
    # All that is loaded by now stays to the end, so the collector need never look at it.
    gc.freeze()
    gc.set_threshold(5_000)
    verbosity: Verbosity = "quiet" if flags.quiet else "verbose" if flags.verbose else "normal"
    with watching(preparation.loaded.graph, verbosity, _draws(flags), flags.heartbeat) as listener:
        runner = AttemptRunner(preparation, spawner, listener, held)
        _make_stoppable(runner, flags)
        run_loop(_check_and_run(runner, flags.lifeline))
    say_summary(runner.state, verbosity)
    return _report_result(runner, flags)


def _make_stoppable(runner: AttemptRunner, flags: RunFlags) -> None:
    stoppable, folder, lifeline = Stoppable(lambda: runner.signal), runner.plan.folder, flags.lifeline

    def attend() -> None:
        runner.on_record = lambda: None
        stoppable.attend(folder, lifeline)
        if lifeline is not None:
            with suppress(OSError):  # The harness has died, which `interrupting` sees to.
                os.write(lifeline, f"{folder.id}\n".encode())

    def forget_frame(*_: object) -> None:
        # After Ctrl-Z the shell has printed below the last frame, so that is no longer ours to erase.
        # A request to stop also wakes a run that was never suspended.
        if not (lifeline is None and stoppable.is_asked and can_draw()):
            STDERR.footer = ()

    if _draws(flags):
        signal.signal(signal.SIGCONT, forget_frame)
    runner.on_record = attend
    if runner.past:  # The checks before a resume may take a while.
        attend()


async def _check_and_run(runner: AttemptRunner, lifeline: int | None) -> None:
    async with runner.cleanup:
        await runner.check()
        with interrupting(runner, lifeline):
            await runner.run()


def _report_result(runner: AttemptRunner, flags: RunFlags) -> int:
    state, folder = runner.state, runner.plan.folder.path
    if on_github_actions() and flags.lifeline is None:  # The harness reports only its last attempt.
        report_result(result_json(state, state.attempts[-1], folder))
    code = -runner.signal if runner.signal else {"succeeded": SUCCEEDED, "waiting": WAITING}.get(state.status, FAILED)
    finished = state.attempts[-1].finished
    output = finished and (finished.output_file or finished.output)
    with printing_result(code):
        if flags.json:
            result = result_json(state, state.attempts[-1], folder)
            if flags.lifeline is not None:  # The harness reads only this line, as outputs may be of any size.
                put_json(_without_outputs(result))
            put_json(result, folder)
            # Of this result, the harness may print only the output.
            warn_of_masks(result if flags.lifeline is None else output, folder)
        else:
            put_run_output(state, folder)
            warn_of_masks(output, folder)
    return code


def _without_outputs(entry: dict[str, Any]) -> dict[str, Any]:
    """Returns a result, or a node in it, with None for its own output and for those of all inside it."""
    small = entry | {"output": None}
    for key in ("nodes", "runs"):
        if key in entry:
            small[key] = {name: _without_outputs(inner) for name, inner in entry[key].items()}
    return small


def _print_plan(preparation: Preparation, flags: RunFlags) -> int:
    from sandrun.cli.one_liner import as_workflow_file
    from sandrun.engine.planning.dry_run import plan_run
    from sandrun.report.plans import put_plan

    loaded, plan = preparation.loaded, plan_run(preparation)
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
    """Exits as the resume would if that is refused."""
    from sandrun.engine.planning.dry_run import plan_run
    from sandrun.report.plans import put_resume_plan

    async def plan_resume() -> "ResumePlan":
        async with runner.cleanup:
            return await runner.plan_resume(is_shown=True)

    resume, loaded = run_loop(plan_resume()), runner.plan.loaded
    executions = SECRETS.mask(resume.as_rows(loaded.graph))
    if not flags.json:
        put_resume_plan(executions)
    if resume.refusal:
        raise resume.refusal
    if flags.json:
        plan = list(map(asdict, plan_run(runner.plan)))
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
        overrides=Overrides(**{each.name: getattr(flags, each.name) for each in fields(Overrides)}),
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
    """`retry` is for runs that are left alone, so it never asks."""
    if flags.lifeline is not None or on_github_actions() or not os.isatty(0):
        return None
    from sandrun.cli.person import PersonAtTerminal

    return PersonAtTerminal()


def _draws(flags: RunFlags) -> bool:
    """Events that are sent to the terminal too would be drawn over."""
    shares_terminal = flags.events is not None and flags.events.is_char_device()
    return can_draw() and not (flags.plain or flags.quiet or shares_terminal)

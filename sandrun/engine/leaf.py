"""Runs a node that does work of its own, in one of the run's slots."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from sandrun.disk import PRIVATE_FOLDER
from sandrun.engine.agent_lists import Calls, choices_for, earlier_session
from sandrun.engine.briefing import Briefer
from sandrun.engine.call_admission import CallAdmission
from sandrun.engine.concurrency import Slot
from sandrun.engine.execution import NodeExecution
from sandrun.engine.expectations import Expectations
from sandrun.engine.sandboxing import BlockedHosts, record_sandbox, sandbox_for
from sandrun.engine.scope import Scope
from sandrun.engine.secrets import secret_flows
from sandrun.errors import (
    AgentError,
    BlockedError,
    CheckError,
    CommandError,
    Failure,
    IdleTimeoutError,
    NodeTimeoutError,
    NotIdempotentError,
)
from sandrun.events import Stored
from sandrun.execution_id import with_labels
from sandrun.git.calls import without_repository
from sandrun.nodes.contexts import Briefing, Facts, PrepareContext, RunContext
from sandrun.nodes.leaf import LeafNode
from sandrun.nodes.urls import origin_if_url
from sandrun.providers.answers import WINDOW, reason_for_being_blocked
from sandrun.records.answers import Answer
from sandrun.records.files import last_lines
from sandrun.sandbox.spec import bind_mounts
from sandrun.text import as_text

_SANDBOX_HINT = "it ran in a sandbox, which shows only `sandbox.mounts` and `env`, and commits only in a `worktree`"
_BLOCKED_HINT = "give it what it lacks, or change the task, then resume"


class WouldRun(Failure):
    """Ends a rehearsal's walk at the first node that cannot be reused. Its message says why."""

    catchable = False


async def run_leaf(execution: NodeExecution, spec: LeafNode, scope: Scope) -> None:
    if execution.attempt.is_rehearsal:
        _refuse_second_act(execution, scope)
        raise WouldRun(execution.reuse.rerun_reason or "")
    slot = Slot(execution.attempt.slots, scope.stopwatches, execution.attempt.spawner, spec.starts_program)
    async with slot if spec.default_timeout else nullcontext(), AsyncExitStack() as ending:
        if scope.failure_scope.is_stopping:
            await asyncio.Future()  # The cancellation is on its way.
        agents = choices_for(execution, scope)
        _begin(execution, agents[0] if agents else spec)
        _refuse_second_act(execution, scope)
        expected, calls = Expectations(execution, scope), Calls(execution)
        blocked = BlockedHosts(execution.attempt.recorder, with_labels(execution.path, execution.identity["labels"]))
        ending.enter_context(blocked.explaining())
        async with expected.watching():
            if not agents:
                expected.output = await _perform(execution, spec, expected, calls, blocked)
            for agent in agents:
                if calls.failures:
                    _begin(execution, agent)
                    await expected.tree.judge_from_here()
                try:
                    async with CallAdmission(execution, agent, expected, slot).admitting() as has_waited:
                        if has_waited and not execution.has_acted:
                            await expected.tree.begin()  # What others did meanwhile is not its work.
                        expected.output = await _perform(execution, agent, expected, calls, blocked)
                    return
                except Failure as failure:
                    calls.hand_over(failure, agents[len(calls.failures) + 1 :])


def _begin(execution: NodeExecution, spec: LeafNode) -> None:
    """Each agent of a list has a log folder of its own."""
    execution.result.facts = Facts(agent=spec.provider)
    execution.start(execution.attempt.recorder.new_folder(execution.path), execution.result.facts.agent)


async def _perform(
    execution: NodeExecution, spec: LeafNode, expected: Expectations, calls: Calls, blocked: BlockedHosts
) -> Any:
    attempt, scope, folder = execution.attempt, expected.scope, str(execution.folder)
    recorder, context = attempt.recorder, await _prepare_context(execution, spec, expected)
    if context.sandbox:
        context = replace(context, sandbox=blocked.watch(context.sandbox))
    action = attempt.stub_for(execution.id, spec, context) or await spec.prepare_to_run(context, attempt.spawner)
    env = {name: origin_if_url(value) for name, value in scope.env.declared.items()}
    sandbox = context.sandbox and context.sandbox.describe()
    recorder.write_given(folder, {**action.given, "cwd": str(context.cwd), "env": env, "sandbox": sandbox})
    if spec.calls_agent:
        record_sandbox(attempt, scope, folder)
    run_context = RunContext(
        identity=execution.identity,
        fingerprint=execution.reuse.fingerprint,
        idempotent=bool(spec.idempotent),
        folder=folder,
        recorder=recorder,
        spawner=attempt.spawner,
        facts=execution.result.facts,
        shows_output=attempt.options.shows_output,
        shows_results=attempt.options.shows_results,
        needs_record=not scope.is_cleanup,
        budget_error=lambda: attempt.ledger.error(attempt.loaded.workflow.budget),
        ask=partial(_ask, execution, scope),
        learn_secrets=execution.learn_secrets if _prints_a_secret(execution) else None,
        used_before=calls.used,
        tool_calls=expected.tree.tool_calls,
    )
    attempt.trees.programs_begun += spec.starts_program
    try:
        run_context.require_record()
        output = await action.perform(run_context)
    except Failure as error:
        if context.sandbox and attempt.confinement and isinstance(error, CommandError | AgentError):
            said, search_path = f"{error}\n{error.info.detail or ''}", context.env.get("PATH", "")
            error.note(hint=attempt.confinement.missing_mount_hint(context.sandbox, said, context.cwd, search_path))
            error.note(hint=_SANDBOX_HINT if isinstance(error, CommandError) else None)
        if scope.section == "check" and isinstance(error, CommandError | IdleTimeoutError | NodeTimeoutError):
            error.info = replace(error.info, type=CheckError.__name__)
        raise
    finally:
        attempt.trees.programs_ended += spec.starts_program
        execution.has_acted |= run_context.has_acted
        calls.used = run_context.used or calls.used
    if recorder.failure:
        raise recorder.failure  # Its logs are not whole, so it must not pass for a success.
    if spec.calls_agent:
        _refuse_if_blocked(execution, output, action.given.get("prompt", ""))
    return output


def _refuse_if_blocked(execution: NodeExecution, answer: Any, prompt: str) -> None:
    recorder = execution.attempt.recorder
    if isinstance(answer, Stored):
        answer = last_lines(recorder.folder.path, answer, WINDOW, WINDOW)
    reason = reason_for_being_blocked(as_text(answer), prompt)
    if reason is not None:
        said = reason.strip() or None
        raise BlockedError(f"{execution.result.facts.agent} says that it is blocked", detail=said, hint=_BLOCKED_HINT)


def _prints_a_secret(execution: NodeExecution) -> bool:
    return any(field != "items" for field, _ in secret_flows(execution.scope.file.loaded).of(execution.node.id))


async def _prepare_context(execution: NodeExecution, spec: LeafNode, expected: Expectations) -> PrepareContext:
    attempt, scope, run_folder = execution.attempt, expected.scope, execution.attempt.recorder.folder
    declared = {"GIT_EDITOR": "true", **scope.added_variables, "SANDRUN_ARTIFACTS": str(run_folder.artifacts)}
    sandbox = await sandbox_for(attempt, scope) if spec.starts_program else None
    if sandbox:
        run_folder.make_private(run_folder.sessions)
    briefing = _brief(execution, spec, scope)
    if sandbox and briefing.scripts:
        sandbox = sandbox.plus(bind_mounts(*(script.parent for script in briefing.scripts)))
    return PrepareContext(
        render=expected.render,
        cwd=scope.cwd,
        env={**(without_repository(scope.env.outer) if scope.worktree else scope.env.outer), **declared},
        artifacts=run_folder.artifacts,
        folder=run_folder.path / str(execution.folder),
        providers=scope.file.loaded.workflow.providers,
        session=earlier_session(execution, scope, spec.provider),
        sandbox=sandbox,
        declared=declared,
        sessions=run_folder.sessions,
        usd_left=attempt.ledger.usd_left(attempt.loaded.workflow.budget),
        free_models=scope.file.loaded.workflow.free_models,
        is_taking_over=execution.has_acted,
        briefing=briefing,
    )


def _brief(execution: NodeExecution, spec: LeafNode, scope: Scope) -> Briefing:
    """Writes the briefing's scripts beside the logs, where the agent cannot change them. They hold no secret."""
    attempt, recorder = execution.attempt, execution.attempt.recorder
    briefer = Briefer(execution.node, scope, attempt.own_scope, attempt.renderer)
    briefing = briefer.briefing(spec, (recorder.folder.path / str(execution.folder)).parent)
    for script, text in briefing.scripts.items():
        with recorder.writing():
            if not script.exists():  # Another agent may be running it.
                script.parent.mkdir(PRIVATE_FOLDER)
                recorder.write_masked(script, [recorder.masker.mask_text(text)])
                script.chmod(0o500)
    return replace(briefing, text=recorder.masker.mask_text(briefing.text))


def _refuse_second_act(execution: NodeExecution, scope: Scope) -> None:
    """Resume refuses this before it starts; only an `always_run` node with a new output can lead here."""
    act = execution.attempt.history.acts.get(execution.key)
    if act is None or execution.node.spec.idempotent or scope.always_run or execution.attempt.options.force:
        return
    if not scope.is_reaction or execution.reuse.is_repeat_of(act):
        raise NotIdempotentError(
            "it may have acted in an earlier attempt and is not idempotent", hint="to run it again, resume with --force"
        )


async def _ask(execution: NodeExecution, scope: Scope, text: str, choices: Sequence[str]) -> Answer:
    from sandrun.engine.asking import Asking  # Only a workflow with an `ask` loads this.

    return await Asking(execution, scope).ask(text, choices)

"""Runs a node that does work of its own, in one of the run's slots."""

import asyncio
from contextlib import nullcontext
from typing import Any

from sandrun.engine.admission.gate import admitted
from sandrun.engine.execution import NodeExecution
from sandrun.engine.layers.agent_lists import Calls, choices_for, earlier_session
from sandrun.engine.layers.expectations import ExecutionChecks
from sandrun.engine.layers.sandboxing import sandbox_for
from sandrun.engine.planning.secret_flows import secret_flows
from sandrun.engine.scope import Scope
from sandrun.engine.slot import Slot
from sandrun.errors import CommandError, Failure, NotIdempotentError
from sandrun.git.calls import without_repository
from sandrun.nodes.actions import installed_provider, prepare
from sandrun.nodes.contexts import Facts, PrepareContext, RunContext
from sandrun.nodes.urls import origin_if_url
from sandrun.process.spawn import inherited
from sandrun.workflow.models import AgentNode, FailNode, HttpNode, Node, RunNode, ValueNode

_SANDBOX_HINT = "it ran in a sandbox, which shows only `sandbox.mounts` and `env`, and commits only in a `worktree`"


class WouldRun(Failure):
    """Ends a rehearsal's walk at the first node that cannot be reused."""

    catchable = False


async def run_leaf(execution: NodeExecution, scope: Scope) -> None:
    attempt, spec = execution.attempt, execution.node.spec
    if attempt.is_rehearsal:
        _refuse_second_act(execution, scope)
        raise WouldRun(execution.path)
    slot = Slot(attempt, scope, starts_program=not isinstance(spec, HttpNode))
    async with nullcontext() if isinstance(spec, ValueNode | FailNode) else slot:
        if scope.failure_scope.is_stopping:
            await asyncio.Future()  # The cancellation is on its way.
        choices = choices_for(execution, scope)
        _begin(execution, choices[0])
        _refuse_second_act(execution, scope)
        checks, calls = ExecutionChecks(execution, scope), Calls(execution)
        async with checks.watching():
            for spec in choices:
                if calls.failures:
                    _begin(execution, spec)
                try:
                    async with admitted(execution, spec, checks, slot) as has_waited:
                        if has_waited and not execution.has_acted:
                            await checks.tree.look_before()  # What others did meanwhile is not its work.
                        checks.output = await _call(execution, spec, checks, calls)
                    return
                except Failure as failure:
                    calls.hand_over(failure, choices[len(calls.failures) + 1 :])


def _begin(execution: NodeExecution, spec: Node) -> None:
    """Each agent of a list has a log folder of its own."""
    execution.result.facts = Facts(agent=spec.agent if isinstance(spec, AgentNode) else None)
    execution.start(execution.attempt.recorder.new_folder(execution.path), execution.result.facts.agent)


async def _call(execution: NodeExecution, spec: Node, checks: ExecutionChecks, calls: Calls) -> Any:
    attempt, recorder, scope, folder = (
        execution.attempt,
        execution.attempt.recorder,
        checks.scope,
        str(execution.folder),
    )
    context = await _prepare_context(execution, checks, folder)
    declared, provider = attempt.loaded.workflow.providers, None
    if isinstance(spec, AgentNode):
        provider = await installed_provider(str(spec.agent), context, declared, attempt.spawner)
    action = prepare(spec, context, declared, earlier_session(execution, scope, spec), provider)
    shown_env = {name: origin_if_url(value) for name, value in scope.env.items()}
    sandbox = context.sandbox and context.sandbox.describe()
    recorder.write_given(folder, {**action.given, "cwd": str(context.cwd), "env": shown_env, "sandbox": sandbox})
    run_context = RunContext(
        identity=execution.identity,
        fingerprint=execution.reuse.fingerprint,
        idempotent=bool(spec.idempotent),
        folder=folder,
        recorder=recorder,
        spawner=attempt.spawner,
        facts=execution.result.facts,
        shows_output=attempt.options.shows_output,
        needs_record=not scope.is_cleanup,
        budget_error=lambda: attempt.ledger.error(attempt.loaded.workflow.budget),
        learn_secrets=execution.learn_secrets if _prints_a_secret(execution) else None,
        used_before=calls.used,
    )
    try:
        run_context.require_record()
        output = await action.perform(run_context)
    except CommandError as error:
        error.note(hint=context.sandbox and _SANDBOX_HINT)
        raise
    finally:
        execution.has_acted |= run_context.has_acted
        calls.used = run_context.used or calls.used
    if recorder.failure:
        raise recorder.failure  # Its logs are not whole, so it must not pass for a success.
    return output


def _prints_a_secret(execution: NodeExecution) -> bool:
    return any(field != "items" for field, _ in secret_flows(execution.attempt.loaded).of(execution.node.id))


async def _prepare_context(execution: NodeExecution, checks: ExecutionChecks, folder: str) -> PrepareContext:
    run_folder, scope = execution.attempt.recorder.folder, checks.scope
    declared = {**scope.declared_env, "SANDRUN_ARTIFACTS": str(run_folder.artifacts)}
    outer = without_repository(inherited()) if scope.worktree else inherited()
    sandbox = (
        await sandbox_for(execution.attempt, scope) if isinstance(execution.node.spec, AgentNode | RunNode) else None
    )
    if sandbox:
        run_folder.make_private(run_folder.sessions)
    usd_left = execution.attempt.ledger.usd_left(execution.attempt.loaded.workflow.budget)
    env, logs = {**outer, **declared}, run_folder.path / folder
    return PrepareContext(
        checks.render,
        scope.cwd,
        env,
        run_folder.artifacts,
        logs,
        sandbox,
        declared,
        run_folder.sessions,
        usd_left,
        execution.has_acted,
    )


def _refuse_second_act(execution: NodeExecution, scope: Scope) -> None:
    """Resume refuses this before it starts; only an `always_run` node with a new output can lead here."""
    act = execution.attempt.history.acts.get(execution.key)
    if act is None or execution.node.spec.idempotent or scope.always_run or execution.attempt.options.force:
        return
    if not scope.is_reaction or execution.reuse.is_repeat_of(act):
        raise NotIdempotentError(
            "it may have acted in an earlier attempt and is not idempotent", hint="to run it again, resume with --force"
        )

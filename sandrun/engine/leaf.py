"""Runs a leaf: a node that does work of its own, such as a command or an agent call.

The leaf takes one of the run's slots. Its kind, in `nodes/`, prepares an action from a `PrepareContext` and performs it
with a `RunContext`. A node with a list of agents tries each in turn, until one answers.
"""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from sandrun.disk import PRIVATE_FOLDER
from sandrun.engine.briefing import Briefer
from sandrun.engine.call_admission import CallAdmission, Calls, choices_for, earlier_session
from sandrun.engine.concurrency import Slot
from sandrun.engine.context import AttemptContext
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
from sandrun.masking.credentials import origin_if_url
from sandrun.nodes.agent.spec import AgentNode
from sandrun.nodes.contexts import Briefing, Effects, Facts, NodeRecord, NodeSpending, PrepareContext, RunContext
from sandrun.nodes.leaf import LeafNode
from sandrun.providers.answers import WINDOW, reason_for_being_blocked
from sandrun.records.files import last_lines
from sandrun.records.side_files import Answer
from sandrun.text import as_text

_SANDBOX_HINT = "it ran in a sandbox, which shows only `sandbox.mounts` and `env`, and commits only in a `worktree`"
_BLOCKED_HINT = "give it what it lacks, or change the task, then resume"


class WouldRun(Failure):
    """Ends a rehearsal's walk at the first node that cannot be reused. Its message says why."""

    catchable = False


async def run_leaf(execution: NodeExecution, spec: LeafNode, scope: Scope) -> None:
    """Runs a leaf that was not reused. A rehearsal must run nothing, so it gets an exception instead."""
    attempt = execution.attempt
    if attempt.is_rehearsal:
        _refuse_second_act(execution, scope)
        raise WouldRun(execution.reuse.rerun_reason or "")
    slot = Slot(attempt.slots, scope.stopwatches, attempt.spawner, spec.starts_program)
    async with AsyncExitStack() as held:
        if spec.default_timeout:  # A kind with no clock, such as `value` or `ask`, needs no slot.
            await held.enter_async_context(slot)
        if scope.failure_scope.is_stopping:
            await asyncio.Future()  # The cancellation is on its way.
        agents = choices_for(execution, scope)
        _begin(execution, agents[0] if agents else spec)
        _refuse_second_act(execution, scope)
        expected = Expectations(execution, scope)
        blocked = BlockedHosts(attempt.recorder, with_labels(execution.path, execution.id.labels))
        held.enter_context(blocked.explaining())
        async with expected.watching():
            if agents:
                expected.output = await _call_agents(execution, agents, expected, slot, blocked)
            else:
                expected.output = await _perform(execution, spec, expected, Calls(execution), blocked)


def _begin(execution: NodeExecution, spec: LeafNode) -> None:
    """Starts the leaf with a new log folder. Each agent of a list has its own."""
    execution.result.facts = Facts(agent=spec.provider)
    execution.start(execution.attempt.recorder.new_folder(execution.path), spec.provider)


async def _call_agents(
    execution: NodeExecution, agents: list[AgentNode], expected: Expectations, slot: Slot, blocked: BlockedHosts
) -> Any:
    """Returns the answer of the first agent that gives one."""
    calls = Calls(execution)
    agent, *backups = agents
    while True:
        try:
            async with CallAdmission(execution, agent, expected, slot).admitting() as has_waited:
                if has_waited and not execution.has_acted:
                    await expected.tree.begin()  # What others did meanwhile is not its work.
                return await _perform(execution, agent, expected, calls, blocked)
        except Failure as failure:
            calls.hand_over(failure, backups)
        agent = backups.pop(0)
        _begin(execution, agent)
        await expected.tree.judge_from_here()


async def _perform(
    execution: NodeExecution, spec: LeafNode, expected: Expectations, calls: Calls, blocked: BlockedHosts
) -> Any:
    """Prepares and performs one command, request or agent call, and returns its output."""
    attempt = execution.attempt
    recorder = attempt.recorder
    scope = expected.scope
    folder = str(execution.folder)
    context = await _prepare_context(execution, spec, expected, blocked)
    action = attempt.stub_for(execution.id, spec, context)
    if action is None:
        action = await spec.prepare_to_run(context, attempt.spawner)
    env = {name: origin_if_url(value) for name, value in scope.env.declared.items()}
    sandbox = context.sandbox.describe() if context.sandbox else None
    recorder.write_given(folder, {**action.given, "cwd": str(context.cwd), "env": env, "sandbox": sandbox})
    if spec.calls_agent:
        record_sandbox(attempt, scope, folder)
    node_record = NodeRecord(
        recorder=recorder,
        identity=execution.identity,
        folder=folder,
        facts=execution.result.facts,
        shows_output=attempt.options.shows_output,
        shows_results=attempt.options.shows_results,
        learn_secrets=execution.learn_secrets if _prints_a_secret(execution) else None,
    )
    run_context = RunContext(
        record=node_record,
        effects=Effects(
            node_record,
            execution.reuse.fingerprint,
            idempotent=bool(spec.idempotent),
            needs_record=not scope.is_cleanup,
        ),
        spending=NodeSpending(lambda: attempt.ledger.error(attempt.loaded.workflow.budget), calls.used),
        spawner=attempt.spawner,
        ask=partial(_ask, execution, scope),
        tool_calls=expected.tree.tool_calls,
    )
    try:
        run_context.effects.require_record()
        with attempt.trees.running_program() if spec.starts_program else nullcontext():
            output = await action.perform(run_context)
    except Failure as error:
        _add_sandbox_hint(attempt, context, error)
        if scope.section == "check" and isinstance(error, CommandError | IdleTimeoutError | NodeTimeoutError):
            error.info = replace(error.info, type=CheckError.__name__)
        raise
    finally:
        execution.has_acted |= run_context.effects.have_begun
        calls.used = run_context.spending.used
    if recorder.failure:
        raise recorder.failure  # Its logs are not whole, so it must not pass for a success.
    if spec.calls_agent:
        _refuse_if_blocked(execution, output, action.given.get("prompt", ""))
    return output


async def _prepare_context(
    execution: NodeExecution, spec: LeafNode, expected: Expectations, blocked: BlockedHosts
) -> PrepareContext:
    attempt = execution.attempt
    scope = expected.scope
    run_folder = attempt.recorder.folder
    declared = {"GIT_EDITOR": "true", **scope.added_variables, "SANDRUN_ARTIFACTS": str(run_folder.artifacts)}
    inherited = scope.env.outer
    if scope.worktree:
        inherited = without_repository(inherited)
    sandbox = await sandbox_for(attempt, scope) if spec.starts_program else None
    briefing = _brief(execution, spec, scope)
    if sandbox:
        run_folder.make_private(run_folder.sessions)
        if briefing.scripts:
            sandbox = sandbox.showing(*(script.parent for script in briefing.scripts))
        sandbox = blocked.watch(sandbox)
    return PrepareContext(
        render=expected.render,
        cwd=scope.cwd,
        env={**inherited, **declared},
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
    """Makes the briefing, and writes its scripts beside the logs, where the agent cannot change them."""
    attempt = execution.attempt
    recorder = attempt.recorder
    briefer = Briefer(execution.node, scope, attempt.own_scope, attempt.renderer)
    briefing = briefer.briefing(spec, (recorder.folder.path / str(execution.folder)).parent)
    for script, text in briefing.scripts.items():
        with recorder.writing():
            if not script.exists():  # Another agent may be running it.
                script.parent.mkdir(PRIVATE_FOLDER)
                recorder.write_masked(script, [recorder.masker.mask_text(text)])
                script.chmod(0o500)
    return replace(briefing, text=recorder.masker.mask_text(briefing.text))


def _prints_a_secret(execution: NodeExecution) -> bool:
    flows = secret_flows(execution.scope.file.loaded).of(execution.node.id)
    return any(field != "items" for field, _ in flows)


async def _ask(execution: NodeExecution, scope: Scope, text: str, choices: Sequence[str]) -> Answer:
    from sandrun.engine.asking import Asking  # Only a workflow with an `ask` loads this.

    return await Asking(execution, scope).ask(text, choices)


def _add_sandbox_hint(attempt: AttemptContext, context: PrepareContext, error: Failure) -> None:
    """A program that fails in a sandbox has often only missed something that the sandbox hides."""
    if not (context.sandbox and attempt.confinement and isinstance(error, CommandError | AgentError)):
        return
    said = f"{error}\n{error.info.detail or ''}"
    search_path = context.env.get("PATH", "")
    error.note(hint=attempt.confinement.missing_mount_hint(context.sandbox, said, context.cwd, search_path))
    if isinstance(error, CommandError):
        error.note(hint=_SANDBOX_HINT)  # This counts only if there is no better hint.


def _refuse_if_blocked(execution: NodeExecution, answer: Any, prompt: str) -> None:
    """Fails an agent whose answer says that it cannot do its task."""
    if isinstance(answer, Stored):
        answer = last_lines(execution.attempt.recorder.folder.path, answer, WINDOW, WINDOW)
    reason = reason_for_being_blocked(as_text(answer), prompt)
    if reason is not None:
        message = f"{execution.result.facts.agent} says that it is blocked"
        raise BlockedError(message, detail=reason.strip() or None, hint=_BLOCKED_HINT)


def _refuse_second_act(execution: NodeExecution, scope: Scope) -> None:
    """A resume mostly refuses this before it starts. An `always_run` node with a new output can still lead here."""
    act = execution.attempt.history.acts.get(execution.key)
    may_repeat = execution.node.spec.idempotent or scope.always_run or execution.attempt.options.force
    if act is None or may_repeat:
        return
    if scope.is_reaction and not execution.reuse.is_repeat_of(act):
        return  # It answers a new ending.
    raise NotIdempotentError(
        "it may have acted in an earlier attempt and is not idempotent", hint="to run it again, resume with --force"
    )

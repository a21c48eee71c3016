"""Runs a leaf: a node that does work of its own, such as a command or an agent call.

The leaf takes one of the run's slots. Its kind, in `nodes/`, prepares an action from a `PrepareContext` and performs it
with a `RunContext`. A node with a list of agents tries each in turn, until one answers.
"""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sandrun.disk import PRIVATE_FOLDER
from sandrun.engine.briefing import Briefer
from sandrun.engine.call_admission import CallAdmission, Failover, choices_for, earlier_session
from sandrun.engine.concurrency import Slot
from sandrun.engine.execution import NodeExecution
from sandrun.engine.scope import Scope
from sandrun.engine.secrets import secret_flows
from sandrun.engine.watching import WatchedWork
from sandrun.errors import (
    BlockedError,
    CheckError,
    CommandError,
    Failure,
    IdleTimeoutError,
    NodeTimeoutError,
    NotIdempotentError,
)
from sandrun.event_values import Stored
from sandrun.git.calls import without_repository
from sandrun.masking.credentials import origin_if_url
from sandrun.nodes.agent.spec import AgentNode
from sandrun.nodes.leaf import (
    Action,
    AgentSetting,
    Briefing,
    Effects,
    Facts,
    LeafNode,
    NodeRecord,
    NodeSpending,
    PrepareContext,
    RunContext,
)
from sandrun.providers.answers import WINDOW, reason_for_being_blocked
from sandrun.records.files import last_lines
from sandrun.records.side_files import Answer
from sandrun.text import as_text

_BLOCKED_HINT = "give it what it lacks, or change the task, then resume"


class WouldRun(Failure):
    """Ends a rehearsal's walk at the first node that cannot be reused. Its message says why."""

    catchable = False


async def run_leaf(execution: NodeExecution, spec: LeafNode, scope: Scope, end_mark: Path | None = None) -> None:
    """Runs a leaf that was not reused. A rehearsal must run nothing, so it gets an exception instead.

    `end_mark` is a file on which a command's keeper is to leave the time of its end.
    """
    attempt = execution.attempt
    if attempt.is_rehearsal:
        _refuse_second_act(execution, scope)
        raise WouldRun(execution.rerun_reason or "")
    slot = Slot(attempt.admission.slots, scope.stopwatches, attempt.spawner, spec.starts_program)
    async with AsyncExitStack() as held:
        if spec.default_timeout:  # A kind with no clock, such as `value` or `ask`, needs no slot.
            await held.enter_async_context(slot)
        if scope.failure_scope.is_stopping:
            await asyncio.Future()  # The cancellation is on its way.
        agents = choices_for(execution, scope)
        _begin(execution, agents[0] if agents else spec)
        _refuse_second_act(execution, scope)
        await _RunningLeaf(execution, scope, end_mark).run(spec, agents, slot)


def _begin(execution: NodeExecution, spec: LeafNode) -> None:
    """Starts the leaf with a new log folder. Each agent of a list has its own."""
    execution.result.facts = Facts(agent=spec.provider)
    execution.start(execution.attempt.recorder.new_folder(execution.path), spec.provider)


class _RunningLeaf:
    """The work of a leaf that has started: one command or request, or the calls to the agents of its list."""

    def __init__(self, execution: NodeExecution, scope: Scope, end_mark: Path | None) -> None:
        self._execution = execution
        self._end_mark = end_mark
        self._attempt = execution.attempt
        self._watched = WatchedWork(execution, scope)
        self._scope = self._watched.scope
        self._failover = Failover(execution)
        self._sandbox = None
        if self._scope.workplace.sandbox:
            from sandrun.engine.sandboxing import LeafSandbox

            self._sandbox = LeafSandbox(execution, self._scope)

    async def run(self, spec: LeafNode, agents: list[AgentNode], slot: Slot) -> None:
        watched = self._watched
        with self._sandbox.blocked_hosts.explaining() if self._sandbox else nullcontext():
            async with watched.watching():
                if agents:
                    watched.output = await self._call_agents(agents, slot)
                else:
                    watched.output = await self._perform(spec)

    async def _call_agents(self, agents: list[AgentNode], slot: Slot) -> Any:
        """Returns the answer of the first agent that gives one."""
        execution = self._execution
        watched = self._watched
        agent, *backups = agents
        while True:
            try:
                async with CallAdmission(execution, agent, watched, slot).admitting() as has_waited:
                    if has_waited and not execution.has_acted:
                        await watched.tree.begin()  # What others did meanwhile is not its work.
                    return await self._perform(agent)
            except Failure as failure:
                self._failover.hand_over(failure, backups)
            agent = backups.pop(0)
            _begin(execution, agent)
            await watched.tree.judge_from_here()

    async def _perform(self, spec: LeafNode) -> Any:
        """Prepares and performs one command, request or agent call, and returns its output."""
        execution = self._execution
        attempt = self._attempt
        context = await self._prepare_context(spec)
        stub_for = attempt.options.stub_for
        action = stub_for(execution.id, spec, context) if stub_for else None
        if action is None:
            action = await spec.prepare_to_run(context, attempt.spawner)
        self._record_given(spec, action, context)
        run_context = self._run_context(spec)
        try:
            run_context.effects.require_record()
            with attempt.trees.running_program() if spec.starts_program else nullcontext():
                output = await action.perform(run_context)
        except Failure as error:
            if self._sandbox:
                self._sandbox.add_hint(error, context)
            if self._scope.section == "check" and isinstance(error, CommandError | IdleTimeoutError | NodeTimeoutError):
                error.info = replace(error.info, type=CheckError.__name__)
            raise
        finally:
            execution.has_acted |= run_context.effects.have_begun
            self._failover.used = run_context.spending.used
        if attempt.recorder.failure:
            raise attempt.recorder.failure  # Its logs are not whole, so it must not pass for a success.
        if spec.calls_agent:
            _refuse_if_blocked(execution, output, action.given.get("prompt", ""))
        return output

    async def _prepare_context(self, spec: LeafNode) -> PrepareContext:
        execution = self._execution
        attempt = self._attempt
        scope = self._scope
        run_folder = attempt.recorder.folder
        declared = {"GIT_EDITOR": "true", **scope.added_variables, "SANDRUN_ARTIFACTS": str(run_folder.artifacts)}
        inherited = scope.env.outer
        if scope.workplace.worktree:
            inherited = without_repository(inherited)
        briefing = _brief(execution, spec, scope)
        sandbox = None
        if self._sandbox and spec.starts_program:
            sandbox = await self._sandbox.build(briefing)
        workflow = scope.file.loaded.workflow
        agent = AgentSetting(
            providers=workflow.providers,
            free_models=workflow.free_models,
            usd_left=attempt.admission.usd_left(),
            session=earlier_session(execution, scope, spec.provider),
            briefing=briefing,
            is_taking_over=execution.has_acted,
        )
        return PrepareContext(
            render=self._watched.render,
            cwd=scope.workplace.cwd,
            env={**inherited, **declared},
            run_folder=run_folder,
            folder=run_folder.path / str(execution.folder),
            agent=agent,
            sandbox=sandbox,
            declared=declared,
            end_mark=self._end_mark,
        )

    def _record_given(self, spec: LeafNode, action: Action, context: PrepareContext) -> None:
        """Writes all that the leaf is given into its log folder."""
        folder = str(self._execution.folder)
        env = {name: origin_if_url(value) for name, value in self._scope.env.declared.items()}
        sandbox = context.sandbox.describe() if context.sandbox else None
        given = {**action.given, "cwd": str(context.cwd), "env": env, "sandbox": sandbox}
        self._attempt.recorder.write_given(folder, given)
        if self._sandbox and spec.calls_agent:
            self._sandbox.record(folder)

    def _run_context(self, spec: LeafNode) -> RunContext:
        execution = self._execution
        attempt = self._attempt
        record = NodeRecord(
            recorder=attempt.recorder,
            identity=execution.identity,
            folder=str(execution.folder),
            facts=execution.result.facts,
            shows_output=attempt.options.shows_output,
            shows_results=attempt.options.shows_results,
            learn_secrets=execution.learn_secrets if _prints_a_secret(execution) else None,
        )
        effects = Effects(
            record,
            execution.fingerprint,
            idempotent=bool(spec.idempotent),
            needs_record=not self._scope.mode.is_cleanup,
        )
        return RunContext(
            record=record,
            effects=effects,
            spending=NodeSpending(attempt.admission.budget_error, self._failover.used),
            spawner=attempt.spawner,
            ask=partial(_ask, execution, self._scope),
            tool_calls=self._watched.tree.tool_calls,
        )


def _brief(execution: NodeExecution, spec: LeafNode, scope: Scope) -> Briefing:
    """Makes the briefing, and writes its scripts beside the logs, where the agent cannot change them."""
    attempt = execution.attempt
    recorder = attempt.recorder
    briefer = Briefer(execution.node, scope, attempt.rendering)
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


def _refuse_if_blocked(execution: NodeExecution, answer: Any, prompt: str) -> None:
    """Fails an agent whose answer says that it cannot do its task."""
    if isinstance(answer, Stored):
        answer = last_lines(execution.attempt.recorder.folder.path, answer, WINDOW, WINDOW)
    reason = reason_for_being_blocked(as_text(answer), prompt)
    if reason is not None:
        message = f"{execution.result.facts.agent} says that it is blocked"
        raise BlockedError(message, detail=reason.strip() or None, hint=_BLOCKED_HINT)


def _refuse_second_act(execution: NodeExecution, scope: Scope) -> None:
    """Raises NotIdempotentError if the leaf may have acted in an earlier attempt and must not act again.

    A resume mostly refuses this before it starts. An `always_run` node with a new output can still lead here.
    """
    act = execution.attempt.history.acts.get(execution.key)
    may_repeat = execution.node.spec.idempotent or scope.mode.always_run or execution.attempt.options.force
    if act is None or may_repeat:
        return
    if scope.mode.is_reaction and not execution.attempt.reuse.is_same_act(execution, act):
        return  # It answers a new ending.
    raise NotIdempotentError(
        "it may have acted in an earlier attempt and is not idempotent", hint="to run it again, resume with --force"
    )

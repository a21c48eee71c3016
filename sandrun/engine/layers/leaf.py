"""Runs a node that does work of its own, in one of the run's slots."""

import asyncio
from contextlib import nullcontext
from typing import Any

from sandrun.engine.admission.gate import admitted
from sandrun.engine.layers.agent_lists import Calls, choices_for, earlier_session
from sandrun.engine.layers.execution import Execution
from sandrun.engine.layers.sandboxing import sandbox_for
from sandrun.engine.planning.secret_flows import secret_flows
from sandrun.engine.scope import Scope
from sandrun.engine.slot import Slot
from sandrun.engine.unit import Unit
from sandrun.errors import CommandError, Failure, NotIdempotentError
from sandrun.git.calls import without_repository
from sandrun.nodes.actions import installed_provider, prepare
from sandrun.nodes.step import Facts, Setting, Step
from sandrun.nodes.urls import shown
from sandrun.process.spawn import inherited
from sandrun.workflow.models import AgentNode, FailNode, HttpNode, Node, RunNode, ValueNode

_SANDBOX_HINT = "it ran in a sandbox, which shows only `sandbox.mounts` and `env`, and commits only in a `worktree`"


class WouldRun(Failure):
    """Ends a rehearsal's walk at the first node that cannot be reused."""

    catchable = False


async def run_leaf(unit: Unit, scope: Scope) -> None:
    run, node = unit.run, unit.place.node
    if run.is_rehearsal:
        _refuse_second_act(unit, scope)
        raise WouldRun(unit.path)
    slot = Slot(run, scope, starts_program=not isinstance(node, HttpNode))
    async with nullcontext() if isinstance(node, ValueNode | FailNode) else slot:
        if scope.lane.is_stopping:
            await asyncio.Future()  # The cancellation is on its way.
        choices = choices_for(unit, scope)
        _begin(unit, choices[0])
        _refuse_second_act(unit, scope)
        execution, calls = Execution(unit, scope), Calls(unit)
        async with execution.watching():
            for node in choices:
                if calls.failures:
                    _begin(unit, node)
                try:
                    async with admitted(unit, node, execution, slot) as has_waited:
                        if has_waited and not unit.has_acted:
                            await execution.tree.look_before()  # What others did meanwhile is not its work.
                        execution.output = await _call(unit, node, execution, calls)
                    return
                except Failure as failure:
                    calls.hand_over(failure, choices[len(calls.failures) + 1 :])


def _begin(unit: Unit, node: Node) -> None:
    """Each agent of a list has a log folder of its own."""
    unit.result.facts = Facts(agent=node.agent if isinstance(node, AgentNode) else None)
    unit.start(unit.run.recorder.new_folder(unit.path), unit.result.facts.agent)


async def _call(unit: Unit, node: Node, execution: Execution, calls: Calls) -> Any:
    run, recorder, scope, folder = unit.run, unit.run.recorder, execution.scope, str(unit.folder)
    setting = await _setting(unit, execution, folder)
    declared, provider = run.loaded.workflow.providers, None
    if isinstance(node, AgentNode):
        provider = await installed_provider(str(node.agent), setting, declared, run.spawner)
    action = prepare(node, setting, declared, earlier_session(unit, scope, node), provider)
    shown_env = {name: shown(value) for name, value in scope.env.items()}
    sandbox = setting.sandbox and setting.sandbox.describe()
    recorder.write_given(folder, {**action.given, "cwd": str(setting.cwd), "env": shown_env, "sandbox": sandbox})
    step = Step(
        identity=unit.identity,
        fingerprint=unit.reuse.fingerprint,
        idempotent=bool(node.idempotent),
        folder=folder,
        recorder=recorder,
        spawner=run.spawner,
        facts=unit.result.facts,
        shows_output=run.conduct.shows_output,
        needs_record=not scope.is_cleanup,
        budget_error=lambda: run.ledger.error(run.loaded.workflow.budget),
        learn_secrets=unit.learn_secrets if _prints_a_secret(unit) else None,
        used_before=calls.used,
    )
    try:
        step.require_record()
        output = await action.perform(step)
    except CommandError as error:
        error.note(hint=setting.sandbox and _SANDBOX_HINT)
        raise
    finally:
        unit.has_acted |= step.has_acted
        calls.used = step.used or calls.used
    if recorder.failure:
        raise recorder.failure  # Its logs are not whole, so it must not pass for a success.
    return output


def _prints_a_secret(unit: Unit) -> bool:
    return any(field != "items" for field, _ in secret_flows(unit.run.loaded).of(unit.place.id))


async def _setting(unit: Unit, execution: Execution, folder: str) -> Setting:
    run_folder, scope = unit.run.recorder.folder, execution.scope
    declared = {**scope.declared_env, "SANDRUN_ARTIFACTS": str(run_folder.artifacts)}
    outer = without_repository(inherited()) if scope.worktree else inherited()
    sandbox = await sandbox_for(unit.run, scope) if isinstance(unit.place.node, AgentNode | RunNode) else None
    if sandbox:
        run_folder.make_private(run_folder.sessions)
    usd_left = unit.run.ledger.usd_left(unit.run.loaded.workflow.budget)
    env, logs = {**outer, **declared}, run_folder.path / folder
    return Setting(
        execution.render,
        scope.cwd,
        env,
        run_folder.artifacts,
        logs,
        sandbox,
        declared,
        run_folder.sessions,
        usd_left,
        unit.has_acted,
    )


def _refuse_second_act(unit: Unit, scope: Scope) -> None:
    """Resume refuses this before it starts; only an `always_run` node with a new output can lead here."""
    act = unit.run.history.acts.get(unit.key)
    if act is None or unit.place.node.idempotent or scope.always_run or unit.run.conduct.force:
        return
    if not scope.is_reaction or unit.reuse.is_repeat_of(act):
        raise NotIdempotentError(
            "it may have acted in an earlier attempt and is not idempotent", hint="to run it again, resume with --force"
        )

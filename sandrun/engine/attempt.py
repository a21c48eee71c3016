"""One attempt, from its last checks to its last event."""

import asyncio
import os
import signal
import time
from collections import ChainMap
from contextlib import AbstractAsyncContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any

from sandrun import __version__
from sandrun.disk import PRIVATE_FOLDER
from sandrun.engine.budget import Ledger
from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import as_failure
from sandrun.engine.failure_scopes import FailureScope
from sandrun.engine.interrupts import Interrupts
from sandrun.engine.layers.group import run_blocks
from sandrun.engine.layers.sandboxing import with_sandbox
from sandrun.engine.planning.cli_versions import unsupported_clis
from sandrun.engine.planning.preflight import missing_programs, workflow_warnings
from sandrun.engine.planning.preparation import Preparation
from sandrun.engine.results import NO_OUTPUT
from sandrun.engine.resuming.branches import branch_in_head
from sandrun.engine.resuming.history import History
from sandrun.engine.resuming.notes import note_trees
from sandrun.engine.run_node import run_node
from sandrun.engine.scope import Parent, Scope
from sandrun.engine.survivors import end_survivors, guard_processes
from sandrun.errors import (
    ErrorInfo,
    Failure,
    GitError,
    MissingProgramError,
    RecordAccessError,
    RepositoryError,
    UsageError,
)
from sandrun.events import (
    AttemptFinished,
    AttemptStarted,
    Checkout,
    CheckoutNoted,
    Event,
    Listener,
    Notice,
    PassingEvent,
    Stored,
)
from sandrun.git.calls import Git
from sandrun.git.layout import repository_of
from sandrun.git.lines import EditedLines
from sandrun.git.trees import Trees
from sandrun.light_dataclasses import light_dataclass
from sandrun.process.keepers import room_for
from sandrun.process.loop import run_loop
from sandrun.process.spawn import Spawner
from sandrun.records.events_file import EventsFile
from sandrun.records.recorder import Recorder
from sandrun.records.state import RunState
from sandrun.records.store import Claim, RunFolder
from sandrun.sandbox.confinement import ConfinedGit, Confinement
from sandrun.workflow.load import LoadedWorkflow


@light_dataclass
class Outcome:
    folder: RunFolder
    state: RunState
    signal: signal.Signals | None


def run_attempt(preparation: Preparation, spawner: Spawner, listener: Listener, held: ExitStack) -> Outcome:
    """Raises a Refusal only before anything is recorded."""
    return run_loop(_Attempt(preparation, listener, held).carry_out(spawner))


class _Attempt:
    def __init__(self, preparation: Preparation, listener: Listener, held: ExitStack) -> None:
        self.plan, self.request, self.past = preparation, preparation.request, preparation.past
        self.listener, self.held = listener, held
        self.recorder = Recorder(preparation.folder, preparation.attempt, preparation.masker)
        self.history = self.past.history if self.past else History()
        self.ledger = self.past.ledger if self.past else Ledger()
        self.state = self.past.state if self.past else RunState(preparation.header)
        self.state.is_for_summary = not self.request.wants_whole_result
        self.interrupts = Interrupts()
        self.events_file: EventsFile | None = None
        self.rehearsal: AttemptContext | None = None
        self.slots = room_for(preparation.loaded.workflow.max_parallel)

    async def carry_out(self, spawner: Spawner) -> Outcome:
        spawner.warn = self._warn
        if self.past:
            guard_processes(self.past.claim, spawner)
            await end_survivors(self.plan.folder, has_crashed=self.state.status == "crashed")
        stale = await self._check_resume(spawner) if self.past else []
        await self._check_programs(spawner)
        checkout = await self._check_repository(spawner)
        self._open_events_file()
        with self.interrupts.catching(self.request.lifeline):
            claim = self._open_record()
            if not self.past:
                guard_processes(claim, spawner)
            attempt = self._make_run(self.recorder, spawner)
            self._announce(stale)
            if checkout:
                self.recorder.emit(CheckoutNoted(checkout=checkout))
            await self._run_to_the_end(attempt)
        return Outcome(self.plan.folder, self.state, self.interrupts.received)

    def _make_run(self, recorder: Recorder, spawner: Spawner) -> AttemptContext:
        own_files = [1, 2, *([self.events_file.descriptor] if self.events_file else [])]
        plan = self.plan
        has_sandbox = any(holder.sandbox for _, holder in plan.loaded.holders)
        confinement = Confinement(spawner, plan.store.home, plan.loaded.files) if has_sandbox else None
        git = ConfinedGit(spawner, confinement=confinement) if confinement else Git(spawner)
        attempt = AttemptContext(
            loaded=plan.loaded,
            inputs=plan.inputs,
            number=plan.attempt,
            options=replace(self.request.options, keep_going=True)
            if plan.loaded.workflow.keep_going
            else self.request.options,
            recorder=recorder,
            spawner=spawner,
            git=git,
            trees=Trees(git, own_files, plan.masker.holds_secret),
            lines=EditedLines(git, plan.masker.holds_secret),
            confinement=confinement,
            worktrees=self.state.worktrees,
            history=self.history,
            ledger=self.ledger,
            slots=asyncio.Semaphore(self.slots),
            run_node=run_node,
            own_trees=set(self.history.trees),
            own_branches={
                each.event.move.branch for moves in self.history.moves.values() for each in moves if each.event.move
            },
        )
        if self.rehearsal:
            attempt.branches, attempt.trees.with_secrets = self.rehearsal.branches, self.rehearsal.trees.with_secrets
        elif (checkout := repository_of(attempt.directory)) and _works_in_checkout(plan.loaded):
            attempt.own_trees.add(checkout)
            attempt.branches.chosen |= branch_in_head(checkout)
        attempt.own_trees |= self.rehearsal.own_trees if self.rehearsal else set()
        return attempt

    async def _check_repository(self, spawner: Spawner) -> Checkout | None:
        if not any(holder.worktree for _, holder in self.plan.loaded.holders):
            return None
        from sandrun.engine.layers.starting_point import check_start

        try:
            return await check_start(Git(spawner, env=self.plan.env), self.plan.loaded, self.state.worktrees.checkouts)
        except GitError as error:
            raise RepositoryError(error.info.message) from None

    def _warn(self, message: str) -> None:
        self.recorder.emit(Notice(message=message))

    async def _check_resume(self, spawner: Spawner) -> list[Event]:
        """Works on a copy of the run that records and starts nothing."""
        from sandrun.engine.resuming.plan import plan_resume

        attempt = self._make_run(Recorder(self.plan.folder, self.plan.attempt, self.plan.masker), spawner)
        attempt.is_rehearsal, attempt.options = True, replace(attempt.options, keep_going=True)
        self.rehearsal = attempt
        return await plan_resume(attempt, self.request.from_node, lambda: self._run_workflow(attempt), self.plan.afresh)

    async def _check_programs(self, spawner: Spawner) -> None:
        def is_done(node_id: str) -> bool:
            return node_id in self.history.records and self.history.records[node_id].is_settled

        loaded, env = self.plan.loaded, {**os.environ, **self.plan.env}
        if missing := missing_programs(loaded, env, is_done) or await unsupported_clis(loaded, env, is_done, spawner):
            raise MissingProgramError(*missing)

    def _open_events_file(self) -> None:
        if (path := self.request.events_file) is None:
            return
        if path.exists() and path.samefile(self.plan.loaded.path):
            raise UsageError(f"--events: {path} is the workflow file, which would be overwritten")
        self.events_file = EventsFile(path, append=self.past is not None)
        self.held.callback(os.close, self.events_file.descriptor)

    def _open_record(self) -> Claim:
        try:
            if self.past:
                claim, self.recorder.journal = self.past.claim, self.past.claim.go_live()
            else:
                claim, self.recorder.journal = self.plan.store.create(self.state.created)
                self.held.enter_context(claim)
            self.plan.folder.artifacts.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        except OSError as error:
            raise RecordAccessError(
                f"{error.filename or self.plan.folder.path} cannot be written: {error.strerror}"
            ) from None
        self.recorder.listeners += [self.state.apply, self.ledger.apply, self._copy_event, self.listener]
        self._copy_event(self.state.created)
        self.listener(self.state.created)
        return claim

    def _copy_event(self, event: Event) -> None:
        if self.events_file and not isinstance(event, PassingEvent):
            try:
                self.events_file.append(event)
            except OSError as error:
                self.events_file = None
                self.listener(Notice(message=f"--events gets no more events: {error.strerror}"))

    def _announce(self, stale: list[Event]) -> None:
        plan, flags = self.plan, self.request.overrides
        started = AttemptStarted(
            attempt=plan.attempt,
            version=__version__,
            inputs=plan.public_inputs,
            secret_inputs=plan.secret_inputs,
            agent=flags.agent,
            model=flags.model,
            keep_going=self.request.options.keep_going,
            nodes={node.id: node.parent.id if node.parent else None for node in plan.loaded.graph.nodes.values()},
        )
        self.recorder.emit(started)
        for note in plan.notes:
            self.recorder.emit(Notice(message=note, level="info"))
        for problem in workflow_warnings(plan.loaded, checks_timeout=flags.timeout is None):
            self._warn(str(problem))
        if self.slots < (wanted := plan.loaded.workflow.max_parallel):
            self._warn(f"the limit on open files (`ulimit -Hn`) allows {self.slots} processes at once, not {wanted}")
        for event in stale:
            self.recorder.emit(replace(event, time=time.time()))

    async def _run_workflow(self, attempt: AttemptContext) -> Any:
        scope = Scope(ChainMap(), FailureScope(attempt.note_failure), attempt.directory, self.plan.env, Parent(None))
        try:
            workflow, scope = attempt.loaded.workflow, with_sandbox(attempt, None, scope)
            async with _in_own_worktree(attempt, scope) as scope:
                output = await run_blocks(attempt, None, workflow, scope)
            return None if output is NO_OUTPUT else attempt.recorder.keep(output, "output")
        except Exception as error:
            attempt.note_failure(as_failure(error))
        return None

    async def _run_to_the_end(self, attempt: AttemptContext) -> None:
        began = time.monotonic()
        work = asyncio.create_task(self._run_workflow(attempt))

        def interrupt(number: signal.Signals) -> None:
            attempt.interruption = ErrorInfo("Interrupted", f"the run was interrupted by {number.name}")
            self._warn(f"{number.name}: ending the run; a second signal skips the grace and `finally`")
            work.cancel()

        def hurry() -> None:
            attempt.skips_cleanup = True
            attempt.spawner.skip_grace()
            for cleanup in attempt.cleanups:
                cleanup.cancel()

        def stop_unrecorded(failure: Failure) -> None:
            attempt.note_failure(failure)
            work.cancel()

        self.interrupts.on_first, self.interrupts.on_second = interrupt, hurry
        self.recorder.on_failure = stop_unrecorded
        await asyncio.wait([work])
        if spent := not attempt.first_failure and self.ledger.overspend(attempt.loaded.workflow.budget):
            self._warn(spent)
        may_be_resumed = work.cancelled() or attempt.first_failure or self.state.attempts[-1].handled_failures
        if may_be_resumed and not (self.recorder.failure or attempt.skips_cleanup):
            attempt.cleanups.add(noting := asyncio.create_task(note_trees(attempt)))
            await asyncio.wait([noting])
        output, seconds = None if work.cancelled() else work.result(), round(time.monotonic() - began, 3)
        self._finish(attempt, output, seconds)
        if self.recorder.failure and self.state.status == "succeeded":
            self._finish(attempt, None, seconds)

    def _finish(self, attempt: AttemptContext, output: Any, seconds: float) -> None:
        failure, received = attempt.first_failure or self.recorder.failure, self.interrupts.received
        output = None if failure or received else output
        self.recorder.emit(
            AttemptFinished(
                status="interrupted" if received else "failed" if failure else "succeeded",
                seconds=seconds,
                output=None if isinstance(output, Stored) else output,
                output_file=output if isinstance(output, Stored) else None,
                error=failure.info if failure else attempt.interruption,
                signal=received.name if received else None,
            )
        )


def _works_in_checkout(loaded: LoadedWorkflow) -> bool:
    """Whether a command or an agent that may edit is set to run in the caller's own directory."""
    return loaded.workflow.worktree is None and any(
        node.spec.may_edit
        and not any((each.spec.worktree or each.spec.cwd) and each.encloses(node) for each in node.lineage)
        for node in loaded.graph.nodes.values()
    )


def _in_own_worktree(attempt: AttemptContext, scope: Scope) -> AbstractAsyncContextManager[Scope]:
    if (settings := attempt.loaded.workflow.worktree) is None:
        return nullcontext(scope)
    from sandrun.engine.layers.worktree import ManagedWorktree

    return ManagedWorktree(attempt, None, settings, scope).inside()

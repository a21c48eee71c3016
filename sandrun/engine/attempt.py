"""One attempt, from its last checks to its last event."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from signal import Signals
from typing import TYPE_CHECKING

from sandrun import __version__
from sandrun.disk import PRIVATE_FOLDER
from sandrun.engine.budget import Ledger
from sandrun.engine.context import AttemptContext
from sandrun.engine.layers.group import run_workflow
from sandrun.engine.layers.starting_point import check_start
from sandrun.engine.planning.images import container_declared_by, missing_in_images
from sandrun.engine.planning.preflight import clis_needed, missing_programs, unsupported_clis, workflow_warnings
from sandrun.engine.planning.preparation import Preparation
from sandrun.engine.ports import Ports
from sandrun.engine.results import NO_OUTPUT, Result
from sandrun.engine.resuming.acts import is_reaction, must_act_once
from sandrun.engine.resuming.history import History
from sandrun.engine.resuming.images import find_images
from sandrun.engine.run_node import run_node
from sandrun.engine.snapshot_notes import SnapshotNotes
from sandrun.engine.survivors import end_survivors, guard_processes
from sandrun.errors import ErrorInfo, Failure, MissingProgramError, RecordAccessError, UsageError
from sandrun.events import (
    FORMAT,
    AttemptFinished,
    AttemptStarted,
    CheckoutNoted,
    Event,
    Listener,
    Notice,
    PassingEvent,
    RunStatus,
    Stored,
)
from sandrun.execution_id import ExecutionId, without_labels
from sandrun.git.calls import Git
from sandrun.git.snapshots import Snapshots
from sandrun.git.stand_ins import FileSorter
from sandrun.process.keepers import room_for
from sandrun.process.spawn import Spawner
from sandrun.records.events_file import EventsFile
from sandrun.records.recorder import Recorder
from sandrun.records.state import RunState
from sandrun.records.store import Claim
from sandrun.records.written_files import written_files
from sandrun.sandbox.backends import Backends
from sandrun.sandbox.confinement import ConfinedGit, Confinement

if TYPE_CHECKING:
    from sandrun.engine.resuming.plan import ResumePlan
    from sandrun.records.memory import Memory


class AttemptRunner:
    """`check` may refuse the attempt, and records nothing. `run` then records it, however it ends."""

    def __init__(
        self,
        preparation: Preparation,
        spawner: Spawner,
        listener: Listener,
        held: ExitStack,
        images_home: Path | None = None,
    ) -> None:
        """`images_home` is the store that keeps its built images, if not the run's own."""
        self.plan, self.request, self.past = preparation, preparation.request, preparation.past
        self.spawner, self.listener, self.held = spawner, listener, held
        self.recorder = Recorder(preparation.folder, preparation.attempt, preparation.masker)
        self.history = self.past.history if self.past else History()
        self.ledger = self.past.ledger if self.past else Ledger()
        self.state = self.past.state if self.past else RunState(preparation.header)
        self.state.is_for_summary = not self.request.wants_whole_result
        self.slots = room_for(preparation.loaded.workflow.max_parallel)
        self.events_file: EventsFile | None = None
        self.rehearsal: AttemptContext | None = None
        self.opening_events: list[Event] = []
        self._secrets_at_start = preparation.masker.secrets_known
        self.signal: Signals | None = None
        self.on_record: Callable[[], None] = lambda: None
        """Called once the run's folder exists."""
        self.cleanup = AsyncExitStack()
        """Stops the sandboxes' back ends. The caller enters it around `check` and `run`."""
        self.containers = list(filter(None, map(container_declared_by, preparation.loaded.graph.root.walk())))
        images_home = images_home or preparation.store.home
        self.backends = Backends(spawner, images_home, preparation.folder.id, self.containers, self._tell)
        self.cleanup.push_async_callback(self.backends.stop)
        self.memory = self._open_memory()
        spawner.warn = self._warn

    def _open_memory(self) -> "Memory | None":
        plan = self.plan
        if not any(node.spec.once_per for node in plan.loaded.graph.root.walk()):
            return None
        from sandrun.records.memory import Memory

        memory = self.held.enter_context(closing(Memory(plan.store, plan.loaded.path, plan.directory)))
        memory.verify()
        return memory

    async def plan_resume(self, is_shown: bool = False) -> "ResumePlan":
        from sandrun.engine.resuming.plan import plan_resume  # A first attempt needs none of `resume`.

        plan = self.plan
        rehearsal = self.rehearsal = self._make_context(Recorder(plan.folder, plan.attempt, plan.masker))
        rehearsal.is_rehearsal, rehearsal.options = True, replace(rehearsal.options, keep_going=True)
        await find_images(rehearsal)
        return await plan_resume(rehearsal, self.request.from_node, plan.afresh, is_shown)

    async def check(self) -> None:
        """Raises a Refusal."""
        plan, loaded = self.plan, self.plan.loaded
        if self.past:
            guard_processes(self.past.claim, self.spawner)
            await end_survivors(plan.folder, has_crashed=self.state.status == "crashed")
            resume = await self.plan_resume()
            if resume.refusal:
                raise resume.refusal
            for event in resume.events:
                self.history.apply(event)
            self.opening_events += resume.events
        done, env = {key for key, record in self.history.records.items() if record.is_settled}, plan.scope.whole_env
        missing = missing_programs(loaded, env, done)
        if missing := missing or await unsupported_clis(loaded, plan.directory, env, done, self.spawner):
            raise MissingProgramError(*missing)
        if missing := await missing_in_images(clis_needed(loaded, done), self.backends, self.spawner):
            raise MissingProgramError(*missing)
        if checkout := await check_start(Git(self.spawner, env=plan.scope.env), plan.scope, self.state.worktrees):
            self.opening_events.append(CheckoutNoted(checkout=checkout))
        self._open_events_file()

    async def run(self) -> None:
        claim = self._open_record()
        self.on_record()
        if not self.past:
            guard_processes(claim, self.spawner)
        context = self._context = self._make_context(self.recorder)
        self._announce()
        notes = SnapshotNotes(context)
        began = time.monotonic()
        work = self._work = asyncio.create_task(run_workflow(context))
        self.recorder.on_failure = self._stop_unrecorded
        await asyncio.wait([work])
        if spent := not context.first_failure and self.ledger.overspend(context.loaded.workflow.budget):
            self._warn(spent)
        result = Result() if work.cancelled() else work.result()
        handled = self.state.attempts[-1].handled_failures
        may_be_resumed = result.status != "succeeded" or context.first_failure or handled
        if may_be_resumed and not self.recorder.failure:
            await asyncio.wait([context.start_cleanup(notes.note_ending())])
        if self.recorder.masker.secrets_known > self._secrets_at_start:
            with suppress(OSError):
                context.snapshots.drop_secrets()
        self._finish(result, seconds := round(time.monotonic() - began, 3))
        if self.recorder.failure and self.state.status == "succeeded":
            self._finish(result, seconds)

    def interrupt(self, number: Signals) -> None:
        """Cancels the nodes. Their processes get their grace, and `finally` runs."""
        self.signal = number
        self._context.interruption = ErrorInfo("Interrupted", f"the run was interrupted by {number.name}")
        self._warn(f"{number.name}: ending the run; a second signal skips the grace and `finally`")
        self._work.cancel()

    def hurry(self) -> None:
        self._context.skips_cleanup = True
        self.spawner.skip_grace()
        for cleanup in self._context.cleanups:
            cleanup.cancel()

    def _stop_unrecorded(self, failure: Failure) -> None:
        self._context.note_failure(failure)
        self._work.cancel()

    def _finish(self, result: Result, seconds: float) -> None:
        failure, signal = self._context.first_failure or self.recorder.failure, self.signal
        output = None if failure or signal or result.output is NO_OUTPUT else result.output
        status: RunStatus = "failed" if failure else "waiting" if result.status == "waiting" else "succeeded"
        self.recorder.emit(
            AttemptFinished(
                status="interrupted" if signal else status,
                seconds=seconds,
                output=None if isinstance(output, Stored) else output,
                output_file=output if isinstance(output, Stored) else None,
                error=failure.info if failure else self._context.interruption,
                signal=signal.name if signal else None,
            )
        )

    def _make_context(self, recorder: Recorder) -> AttemptContext:
        plan, spawner, options = self.plan, self.spawner, self.request.options
        confinement = self._confinement()
        if confinement:
            self.cleanup.push_async_callback(confinement.stop)
        git = ConfinedGit(spawner, confinement=confinement) if confinement else Git(spawner)
        attempt = AttemptContext(
            root_scope=plan.scope,
            number=plan.attempt,
            options=replace(options, keep_going=options.keep_going or plan.loaded.workflow.keep_going),
            recorder=recorder,
            spawner=spawner,
            git=git,
            snapshots=self.rehearsal.snapshots if self.rehearsal else self._make_snapshots(git),
            confinement=confinement,
            worktrees=self.state.worktrees,
            history=self.history,
            ledger=self.ledger,
            slots=asyncio.Semaphore(self.slots),
            ports=self.cleanup.enter_context(closing(Ports(plan.store.home / "ports"))),
            run_node=run_node,
            memory=self.memory,
        )
        if self.request.from_node:
            attempt.from_execution = ExecutionId.parse(without_labels(self.request.from_node))
        if self.rehearsal:
            attempt.branches, attempt.changed_trees = self.rehearsal.branches, self.rehearsal.changed_trees
        return attempt

    def _make_snapshots(self, git: Git) -> Snapshots:
        plan = self.plan
        sorter = FileSorter(plan.masker.holds_secret, self.state.created.time, self._own_output())
        for tree, past in self.history.trees.items():
            sorter.own_files[tree] |= past.own_files
        for tree, path in written_files(plan.folder) if self.past else ():
            sorter.own_files[tree].add(path)
        snapshots = Snapshots(git, plan.folder.snapshots, plan.folder.path / "indexes", sorter)
        self.cleanup.callback(snapshots.close)
        return snapshots

    def _own_output(self) -> list[int | Path]:
        """Where sandrun's own output goes."""
        return [1, 2, *([self.request.events_file] if self.request.events_file else [])]

    def _confinement(self) -> Confinement | None:
        loaded = self.plan.loaded
        if not (sandboxes := [node.spec.sandbox for node in loaded.graph.root.walk() if node.spec.sandbox]):
            return None
        obeyed = [*loaded.files, *(each.build for each in self.containers if each.build)]
        if any(each.network is not True for each in sandboxes):  # A build has the network, and may run what it copies.
            obeyed += self.backends.copied_into_images()
        return Confinement(self.spawner, self.plan.store.home, obeyed, loaded.settings_folders, self.backends)

    def _tell(self, message: str) -> None:
        """Also during `check`, when there is no record yet."""
        notice = Notice(message=message, level="info")
        self.recorder.emit(notice) if self.recorder.listeners else self.listener(notice)

    def _warn(self, message: str) -> None:
        self.recorder.emit(Notice(message=message))

    def _open_events_file(self) -> None:
        if (path := self.request.events_file) is None:
            return
        if path.exists() and not self.plan.loaded.inline and path.samefile(self.plan.loaded.path):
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
            file = error.filename or self.plan.folder.path
            raise RecordAccessError(f"{file} cannot be written: {error.strerror}") from None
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

    def _announce(self) -> None:
        plan, flags = self.plan, self.request.overrides
        nodes = plan.loaded.graph.nodes.values()
        started = AttemptStarted(
            attempt=plan.attempt,
            version=__version__,
            inputs=plan.public_inputs,
            secret_inputs=plan.secret_inputs,
            agent=flags.agent,
            model=flags.model,
            keep_going=self.request.options.keep_going,
            format=FORMAT,
            inline_workflow=plan.loaded.inline,
            nodes={node.id: node.lineage[-2].id or None for node in nodes},
            max_attempts=plan.loaded.workflow.max_attempts,
            act_once=tuple(node.id for node in nodes if must_act_once(node) and not is_reaction(node)),
        )
        self.recorder.emit(started)
        for note in plan.notes:
            self.recorder.emit(Notice(message=note, level="info"))
        for problem in workflow_warnings(plan.loaded, self.request.env, checks_timeout=flags.timeout is None):
            self._warn(str(problem))
        if self.slots < (wanted := plan.loaded.workflow.max_parallel):
            self._warn(f"the limit on open files (`ulimit -Hn`) allows {self.slots} processes at once, not {wanted}")
        for event in self.opening_events:
            self.recorder.emit(replace(event, time=time.time()))

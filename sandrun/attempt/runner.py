"""Takes one attempt from its last checks to its last event.

The code for sandboxes, worktrees, checks and a backlog's memory is loaded here, and only if the workflow uses it.
"""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from signal import Signals
from typing import TYPE_CHECKING

from sandrun import __version__
from sandrun.attempt.preflight import missing_programs, unsupported_clis, workflow_warnings
from sandrun.attempt.preparation import Preparation
from sandrun.disk import PRIVATE_FOLDER
from sandrun.engine.budget import Ledger
from sandrun.engine.context import Admission, AttemptContext, AttemptOptions
from sandrun.engine.definitions import acts_once_in_a_run
from sandrun.engine.digests import Digests, ValueDigests, path_roles
from sandrun.engine.execution import Checks, Reuse
from sandrun.engine.history import History
from sandrun.engine.results import NO_OUTPUT, Result
from sandrun.engine.run_node import run_workflow
from sandrun.engine.scope import Rendering
from sandrun.engine.trees import SnapshotLog, Trees
from sandrun.errors import ErrorInfo, Failure, MissingProgramError, RecordAccessError, UsageError
from sandrun.event_values import Stored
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
)
from sandrun.execution_id import ExecutionId, without_labels
from sandrun.git.calls import Git
from sandrun.git.layout import repository_of
from sandrun.git.snapshots import Snapshots
from sandrun.git.stand_ins import FileSorter
from sandrun.process.keepers import room_for
from sandrun.process.marks import marks_of_run
from sandrun.process.spawn import Spawner
from sandrun.records.journal import EventsFile
from sandrun.records.recorder import Recorder
from sandrun.records.side_files import written_files
from sandrun.records.state import RunState
from sandrun.records.store import Claim

if TYPE_CHECKING:
    from sandrun.attempt.sandboxes import AttemptSandboxes
    from sandrun.engine.worktrees.manager import WorktreeManager
    from sandrun.records.memory import Memory
    from sandrun.resume.plan import ResumePlan


class AttemptRunner:
    """Carries out one attempt. `check` may refuse it, and records nothing. `run` then records it, however it ends."""

    # These two exist once `run` has begun.
    _context: AttemptContext
    _work: asyncio.Task[Result]

    def __init__(
        self,
        preparation: Preparation,
        spawner: Spawner,
        listener: Listener,
        held: ExitStack,
        images_home: Path | None = None,
    ) -> None:
        """`held` closes what must stay open until the attempt is over, such as the claim on the run.

        `images_home` is the store that keeps the built container images, if that is not the run's own store.
        """
        self.preparation = preparation
        self.request = preparation.request
        self.past = preparation.past
        self.spawner = spawner
        self.listener = listener
        self.held = held
        self.recorder = Recorder(preparation.folder, preparation.attempt, preparation.masker)
        if self.past:
            self.history = self.past.history
            self.ledger = self.past.ledger
            self.state = self.past.state
        else:
            self.history = History()
            self.ledger = Ledger()
            self.state = RunState(preparation.header)
        self.state.is_for_summary = not self.request.wants_whole_result
        self.slots = room_for(preparation.loaded.workflow.max_parallel)
        self.events_file: EventsFile | None = None
        self._planned_trees: Trees | None = None
        self.opening_events: list[Event] = []
        self._secrets_at_start = preparation.masker.secrets_known
        self.signal: Signals | None = None
        self.cleanup = AsyncExitStack()
        """This stops the sandboxes' back ends. The caller enters it around `check` and `run`."""
        self._images_home = images_home or preparation.store.home
        self.memory = self._open_memory()
        spawner.warn = self._warn

    def _open_memory(self) -> "Memory | None":
        preparation = self.preparation
        if not any(node.spec.once_per for node in preparation.loaded.graph.root.walk()):
            return None
        from sandrun.records.memory import Memory

        memory = self.held.enter_context(
            closing(Memory(preparation.store, preparation.loaded.path, preparation.directory))
        )
        memory.verify()
        return memory

    @cached_property
    def sandboxes(self) -> "AttemptSandboxes | None":
        if not any(node.spec.sandbox for node in self.preparation.loaded.graph.root.walk()):
            return None
        from sandrun.attempt.sandboxes import AttemptSandboxes

        sandboxes = AttemptSandboxes(self.preparation, self.spawner, self._images_home, self._tell)
        self.cleanup.push_async_callback(sandboxes.confinement.stop)
        return sandboxes

    @cached_property
    def worktree_manager(self) -> "WorktreeManager | None":
        if not any(node.spec.worktree for node in self.preparation.loaded.graph.root.walk()):
            return None
        from sandrun.engine.worktrees.manager import WorktreeManager

        return self.cleanup.enter_context(closing(WorktreeManager(self.preparation.store.home / "ports")))

    async def plan_resume(self, is_shown: bool = False) -> "ResumePlan":
        """Rehearses the attempt to decide what it reuses. With `is_shown`, for `--dry-run`, it repairs nothing."""
        assert self.past
        preparation = self.preparation
        # With no journal, this recorder keeps nothing.
        recorder = Recorder(preparation.folder, preparation.attempt, preparation.masker)
        rehearsal = self.make_context(recorder, is_rehearsal=True)
        self._planned_trees = rehearsal.trees
        return await self.past.plan(rehearsal, self.request.from_node, preparation.how_to_start_afresh, is_shown)

    async def check(self) -> None:
        """Raises a Refusal if the attempt must not start. For a resume, it also applies the plan to the history."""
        preparation = self.preparation
        if self.past:
            await self.past.end_processes(self.spawner)
            resume = await self.plan_resume()
            if resume.refusal:
                raise resume.refusal
            for event in resume.events:
                self.history.apply(event)
            self.opening_events += resume.events
        await self._check_programs()
        if self.worktree_manager:
            git = Git(self.spawner, env=preparation.scope.env.declared)
            checkout = await self.worktree_manager.check_start(git, preparation.scope, self.state.worktrees)
            if checkout:
                self.opening_events.append(CheckoutNoted(checkout=checkout))
        self._open_events_file()

    async def _check_programs(self) -> None:
        """Refuses if a node that has yet to run lacks its program, here or in its image."""
        preparation = self.preparation
        done = {key for key, record in self.history.records.latest.items() if record.is_resolved}
        env = preparation.scope.whole_env
        problems = missing_programs(preparation.loaded, env, done)
        if not problems:
            problems = await unsupported_clis(preparation.loaded, preparation.directory, env, done, self.spawner)
        if not problems and self.sandboxes:
            problems = await self.sandboxes.check_images(done)
        if problems:
            raise MissingProgramError(*problems)

    async def run(self, on_new_record: Callable[[], None] = lambda: None) -> None:
        """Opens the record, runs the workflow and records how it ended.

        In a first attempt, `on_new_record` is called once the run's folder exists.
        """
        claim = self._open_record()
        if not self.past:
            on_new_record()
            self.spawner.hold(claim.await_earlier_processes(), marks_of_run(bytes(claim.folder.path)))
        context = self.make_context(self.recorder, is_rehearsal=False)
        self._context = context
        self._announce()
        snapshot_log = SnapshotLog(context.trees, self.recorder)
        began = time.monotonic()
        work = asyncio.create_task(run_workflow(context))
        self._work = work
        self.recorder.on_failure = self._stop_as_recording_failed
        await asyncio.wait([work])
        if not context.ending.first_failure:
            overspend = self.ledger.overspend(context.loaded.workflow.budget)
            if overspend:
                self._warn(overspend)
        result = Result() if work.cancelled() else work.result()
        handled = self.state.attempts[-1].handled_failures
        may_be_resumed = result.status != "succeeded" or context.ending.first_failure or handled
        if may_be_resumed and not self.recorder.failure:
            await asyncio.wait([context.ending.start_cleanup(snapshot_log.record_ending())])
        self.spawner.expect_no_more()
        if self.recorder.masker.secrets_known > self._secrets_at_start:
            with suppress(OSError):
                context.trees.snapshots.drop_secrets()
        seconds = round(time.monotonic() - began, 3)
        self._finish(result, seconds)
        # If the ending itself could not be recorded, the run must not count as a success.
        if self.recorder.failure and self.state.status == "succeeded":
            self._finish(result, seconds)

    def interrupt(self, number: Signals) -> None:
        """Cancels the nodes. Their processes get their grace, and `finally` runs."""
        self.signal = number
        self._context.ending.interruption = ErrorInfo("Interrupted", f"the run was interrupted by {number.name}")
        self._warn(f"{number.name}: ending the run; a second signal skips the grace and `finally`")
        self._work.cancel()

    def hurry(self) -> None:
        """Kills the processes with no grace and skips `finally`, as a second signal asks."""
        self.spawner.skip_grace()
        self._context.ending.skip_cleanup()

    def _stop_as_recording_failed(self, failure: Failure) -> None:
        self._context.ending.fail(failure)
        self._work.cancel()

    def _finish(self, result: Result, seconds: float) -> None:
        failure = self._context.ending.first_failure or self.recorder.failure
        signal = self.signal
        output = None if failure or signal or result.output is NO_OUTPUT else result.output
        status: RunStatus
        if signal:
            status = "interrupted"
        elif failure:
            status = "failed"
        elif result.status == "waiting":
            status = "waiting"
        else:
            status = "succeeded"
        self.recorder.emit(
            AttemptFinished(
                status=status,
                seconds=seconds,
                output=None if isinstance(output, Stored) else output,
                output_file=output if isinstance(output, Stored) else None,
                error=failure.info if failure else self._context.ending.interruption,
                signal=signal.name if signal else None,
            )
        )

    def make_context(self, recorder: Recorder, is_rehearsal: bool) -> AttemptContext:
        preparation = self.preparation
        folder = preparation.folder
        checkout = repository_of(preparation.directory) or str(preparation.directory)
        roles = path_roles(checkout, str(folder.home), preparation.scope.env.outer)
        context = AttemptContext(
            root_scope=preparation.scope,
            number=preparation.attempt,
            options=self._options(is_rehearsal),
            is_rehearsal=is_rehearsal,
            recorder=recorder,
            history=self.history,
            digests=Digests(ValueDigests(recorder.masker, folder.id, roles), recorder, preparation.attempt),
            rendering=Rendering(recorder, preparation.loaded),
            spawner=self.spawner,
            admission=Admission(self.slots, self.ledger, preparation.loaded.workflow.budget),
            trees=self._make_trees(),
            confinement=self.sandboxes.confinement if self.sandboxes else None,
            worktree_manager=self.worktree_manager,
            memory=self.memory,
        )
        context.checks = _checks_for(context)
        context.reuse = self.past.reuse_for(context) if self.past else Reuse()
        return context

    def _options(self, is_rehearsal: bool) -> AttemptOptions:
        options = self.request.options
        if self.preparation.loaded.workflow.keep_going or is_rehearsal:
            options = options._replace(keep_going=True)
        if self.request.from_node:
            options = options._replace(from_execution=ExecutionId.parse(without_labels(self.request.from_node)))
        return options

    def _make_trees(self) -> Trees:
        """Makes the context's `Trees`. A resume takes over the snapshots and findings of its plan's rehearsal."""
        git = self.sandboxes.confinement.git() if self.sandboxes else Git(self.spawner)
        planned = self._planned_trees
        if planned is None:
            return Trees(git, self._make_snapshots(git), self.state.worktrees, self.history.effects)
        trees = Trees(git, planned.snapshots, self.state.worktrees, self.history.effects)
        trees.branches = planned.branches
        trees.changed_outside = planned.changed_outside
        return trees

    def _make_snapshots(self, git: Git) -> Snapshots:
        preparation = self.preparation
        sorter = FileSorter(preparation.masker.holds_secret, self.state.created.time, self._own_output())
        for tree, past in self.history.effects.trees.items():
            sorter.own_files[tree] |= past.own_files
        if self.past:
            for tree, path in written_files(preparation.folder.path):
                sorter.own_files[tree].add(path)
        snapshots = Snapshots(git, preparation.folder.snapshots, preparation.folder.indexes, sorter)
        self.cleanup.callback(snapshots.close)
        return snapshots

    def _own_output(self) -> list[int | Path]:
        """Returns the descriptors and files that sandrun's own output goes to."""
        outputs: list[int | Path] = [1, 2]
        if self.request.events_file:
            outputs.append(self.request.events_file)
        return outputs

    def _tell(self, message: str) -> None:
        """Shows a message to the user. It also works during `check`, when there is no record yet."""
        notice = Notice(message=message, level="info")
        if self.recorder.listeners:
            self.recorder.emit(notice)
        else:
            self.listener(notice)

    def _warn(self, message: str) -> None:
        self.recorder.emit(Notice(message=message))

    def _open_events_file(self) -> None:
        path = self.request.events_file
        if path is None:
            return
        if path.exists() and not self.preparation.loaded.inline and path.samefile(self.preparation.loaded.path):
            raise UsageError(f"--events: {path} is the workflow file, which would be overwritten")
        self.events_file = EventsFile(path, append=self.past is not None)
        self.held.callback(os.close, self.events_file.descriptor)

    def _open_record(self) -> Claim:
        try:
            if self.past:
                claim = self.past.claim
                self.recorder.journal = claim.go_live()
            else:
                claim, self.recorder.journal = self.preparation.store.create(self.state.created)
                self.held.enter_context(claim)
            self.preparation.folder.artifacts.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        except OSError as error:
            file = error.filename or self.preparation.folder.path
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
        """Emits the attempt's first events: its start, the notes and warnings, and the events that `check` prepared."""
        preparation = self.preparation
        flags = self.request.overrides
        nodes = preparation.loaded.graph.nodes.values()
        started = AttemptStarted(
            attempt=preparation.attempt,
            version=__version__,
            inputs=preparation.public_inputs,
            secret_inputs=preparation.secret_inputs,
            agent=flags.agent,
            model=flags.model,
            keep_going=self.request.options.keep_going,
            format=FORMAT,
            inline_workflow=preparation.loaded.inline,
            nodes={node.id: node.lineage[-2].id or None for node in nodes},
            max_attempts=preparation.loaded.workflow.max_attempts,
            act_once=tuple(node.id for node in nodes if acts_once_in_a_run(node)),
        )
        self.recorder.emit(started)
        for note in preparation.notes:
            self.recorder.emit(Notice(message=note, level="info"))
        for problem in workflow_warnings(preparation.loaded, self.request.env, checks_timeout=flags.timeout is None):
            self._warn(str(problem))
        wanted = preparation.loaded.workflow.max_parallel
        if self.slots < wanted:
            self._warn(f"the limit on open files (`ulimit -Hn`) allows {self.slots} processes at once, not {wanted}")
        for event in self.opening_events:
            self.recorder.emit(replace(event, time=time.time()))


def _checks_for(attempt: AttemptContext) -> Checks:
    if attempt.is_rehearsal or not attempt.definitions.has_check(attempt.loaded.graph.root):
        return Checks()
    from sandrun.engine.checks import CheckRunner

    return CheckRunner(attempt)

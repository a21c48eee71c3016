"""How nodes run side by side: the first failure stops the others at once, and only so many hold a slot."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any, Self

from sandrun.errors import Failure
from sandrun.process.spawn import Spawner


class FailureScope:
    """Where a piece of work reports a failure that nothing will handle, and learns that it is being stopped.

    A cancellation takes a few turns of the loop to reach nested tasks. In those a waiting node could take the
    failed node's slot and start, so the news also travels here, without a turn.
    """

    def __init__(self, abort: Callable[[Failure], None] = lambda _: None, outer: "FailureScope | None" = None) -> None:
        self.abort = abort
        self.stopped = False
        self._outer = outer

    @property
    def is_stopping(self) -> bool:
        return self.stopped or (self._outer is not None and self._outer.is_stopping)

    def catching(self, may_handle: Callable[[Failure], bool]) -> "FailureScope":
        """Returns an inner scope that passes on only the failures that `may_handle` turns down.

        `on_error` and loops use it, so that a failure which they may yet handle stops no other work.
        """

        def abort_unless_handled(failure: Failure) -> None:
            if not may_handle(failure):
                self.abort(failure)

        return FailureScope(abort_unless_handled, self)


class Siblings:
    """Tasks that run side by side, each in a failure scope of its own."""

    def __init__(self, tasks: asyncio.TaskGroup, outer: FailureScope, keep_going: bool) -> None:
        self._tasks = tasks
        self._outer = outer
        self._keep_going = keep_going
        self._running: dict[FailureScope, asyncio.Task[None]] = {}
        self._failures: list[Failure] = []
        self.stopped = False

    def start(self, work: Callable[[FailureScope], Coroutine[Any, Any, None]]) -> None:
        scope = FailureScope(outer=self._outer)
        scope.abort = partial(self._abort, scope)

        async def run() -> None:
            try:
                await work(scope)
            finally:
                del self._running[scope]

        self._running[scope] = self._tasks.create_task(run())

    def _abort(self, failed: FailureScope, failure: Failure) -> None:
        self._failures.append(failure)
        if not self._keep_going and not self.stopped:
            self.stopped = True
            for scope, task in self._running.items():
                if scope is not failed:
                    scope.stopped = True
                    task.cancel()
        self._outer.abort(failure)

    def raise_failure(self) -> None:
        """Raises the first failure, unless a later one is of a sort that no `on_error` may hide."""
        for failure in self._failures:
            if not failure.catchable:
                raise failure
        if self._failures:
            raise self._failures[0]


@asynccontextmanager
async def side_by_side(scope: FailureScope, keep_going: bool) -> AsyncIterator[Siblings]:
    """Waits for all the tasks that are started in the body, then raises their failure."""
    async with asyncio.TaskGroup() as tasks:
        siblings = Siblings(tasks, scope, keep_going)
        yield siblings
    siblings.raise_failure()


def timeout_after(seconds: float) -> asyncio.Timeout:
    """Like `asyncio.timeout`, but an infinite time never runs out."""
    if math.isinf(seconds):
        return asyncio.timeout(None)
    return asyncio.timeout(seconds)


class Stopwatch:
    """A group's timeout. It is paused while all that the group does is wait for a slot."""

    def __init__(self, seconds: float) -> None:
        self.timeout = timeout_after(seconds)
        self._waiting = 0
        self._running = 0
        self._seconds_left_when_paused: float | None = None

    def count(self, waiting: int, running: int) -> None:
        """Adds to the numbers of the group's nodes that wait and that run."""
        self._waiting += waiting
        self._running += running
        if self.timeout.expired():
            return
        now = asyncio.get_running_loop().time()
        if self._waiting and not self._running:
            deadline = self.timeout.when()
            if deadline is not None:
                self._seconds_left_when_paused = deadline - now
                self.timeout.reschedule(None)
        elif self._seconds_left_when_paused is not None:
            self.timeout.reschedule(now + self._seconds_left_when_paused)
            self._seconds_left_when_paused = None


@contextmanager
def pausing(stopwatches: Sequence[Stopwatch]) -> Iterator[None]:
    """Counts a node as waiting, so that the timeouts around it pause unless another of their nodes runs."""
    _count(stopwatches, waiting=1)
    try:
        yield
    finally:
        _count(stopwatches, waiting=-1)


def _count(stopwatches: Sequence[Stopwatch], waiting: int, running: int = 0) -> None:
    for stopwatch in stopwatches:
        stopwatch.count(waiting, running)


class Slot:
    """One node's hold on one of the run's `max_parallel` slots. Only the time in which it is held is timed."""

    def __init__(
        self, slots: asyncio.Semaphore, stopwatches: Sequence[Stopwatch], spawner: Spawner, starts_program: bool
    ) -> None:
        self._slots = slots
        self._stopwatches = stopwatches
        self._spawner = spawner
        self._starts_program = starts_program
        self._held: ExitStack | None = None

    async def __aenter__(self) -> Self:
        _count(self._stopwatches, waiting=1)
        try:
            await self.take()
        except BaseException:
            _count(self._stopwatches, waiting=-1)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.give_up()
        _count(self._stopwatches, waiting=-1)

    @property
    def must_wait(self) -> bool:
        return self._held is None and self._slots.locked()

    async def take(self) -> None:
        if self._held is not None:
            return
        await self._slots.acquire()
        self._held = ExitStack()
        self._held.callback(self._slots.release)
        _count(self._stopwatches, waiting=-1, running=1)
        if self._starts_program:
            self._held.enter_context(self._spawner.expecting_command())

    def give_up(self) -> None:
        """Lets another node run while this one waits for something else."""
        if self._held is None:
            return
        self._held.close()
        self._held = None
        _count(self._stopwatches, waiting=1, running=-1)

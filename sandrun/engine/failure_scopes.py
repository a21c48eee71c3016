"""Running siblings side by side, so that the first failure stops the others at once."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from sandrun.errors import Failure


class FailureScope:
    """Where a piece of work reports a failure that nothing will handle, and learns that it is being stopped.

    A cancellation takes a few turns of the loop to reach nested tasks. In those a waiting node could take the
    failed node's slot and start, so the news also travels here, without a turn.
    """

    def __init__(self, abort: Callable[[Failure], None] = lambda _: None, outer: "FailureScope | None" = None) -> None:
        self.abort = abort
        self._outer = outer
        self.stopped = False

    @property
    def is_stopping(self) -> bool:
        return self.stopped or (self._outer is not None and self._outer.is_stopping)

    def catching(self, may_handle: Callable[[Failure], bool]) -> "FailureScope":
        """A scope for work whose failure a strategy or a loop may yet handle."""
        return FailureScope(lambda failure: None if may_handle(failure) else self.abort(failure), self)


class Siblings:
    def __init__(self, tasks: asyncio.TaskGroup, scope: FailureScope, keep_going: bool) -> None:
        self._tasks, self._outer, self._keep_going = tasks, scope, keep_going
        self._running: dict[FailureScope, asyncio.Task[None]] = {}
        self._failures: list[Failure] = []
        self.stopped = False

    def start(self, work: Callable[[FailureScope], Coroutine[Any, Any, None]]) -> None:
        async def run() -> None:
            try:
                await work(scope)
            finally:
                del self._running[scope]

        scope: FailureScope = FailureScope(lambda failure: self._abort(scope, failure), self._outer)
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

    @property
    def failure(self) -> Failure | None:
        """The first, unless a later one is of a sort that no strategy may hide."""
        return min(self._failures, key=lambda failure: failure.catchable, default=None)


@asynccontextmanager
async def side_by_side(scope: FailureScope, keep_going: bool) -> AsyncIterator[Siblings]:
    """Waits for all that is started in it, then raises their failure."""
    async with asyncio.TaskGroup() as tasks:
        siblings = Siblings(tasks, scope, keep_going)
        yield siblings
    if siblings.failure:
        raise siblings.failure


class Stopwatch:
    """A group's timeout. It stands still while all that the group does is wait for a slot."""

    def __init__(self, seconds: float) -> None:
        self.timeout = asyncio.timeout(None if math.isinf(seconds) else seconds)
        self._waiting = self._running = 0
        self._left: float | None = None

    def count(self, waiting: int, running: int) -> None:
        self._waiting += waiting
        self._running += running
        if self.timeout.expired():
            return
        now, deadline = asyncio.get_running_loop().time(), self.timeout.when()
        if self._waiting and not self._running:
            if deadline is not None:
                self._left = deadline - now
                self.timeout.reschedule(None)
        elif self._left is not None:
            self.timeout.reschedule(now + self._left)
            self._left = None

"""One of the run's `max_parallel` slots, as a node holds it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

from sandrun.engine.context import AttemptContext
from sandrun.engine.scope import Scope


class Slot:
    """The timeouts around the node count only the time in which it is held."""

    def __init__(self, attempt: AttemptContext, scope: Scope, starts_program: bool) -> None:
        self._attempt, self._stopwatches, self._starts_program = attempt, scope.stopwatches, starts_program
        self._held: ExitStack | None = None

    async def __aenter__(self) -> Self:
        self._count(1, 0)
        try:
            await self.take()
        except BaseException:
            self._count(-1, 0)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.give_up()
        self._count(-1, 0)

    @property
    def must_wait(self) -> bool:
        return self._held is None and self._attempt.slots.locked()

    async def take(self) -> None:
        if self._held is None:
            await self._attempt.slots.acquire()
            self._held = ExitStack()
            self._held.callback(self._attempt.slots.release)
            self._count(-1, 1)
            if self._starts_program:
                self._held.enter_context(self._attempt.spawner.expecting_command())

    def give_up(self) -> None:
        """Lets another node run while this one waits for something else."""
        if self._held is not None:
            self._held.close()
            self._held = None
            self._count(1, -1)

    @contextmanager
    def idling(self) -> Iterator[None]:
        """For a node that takes no slot: the timeouts around it do not count this time either."""
        self._count(1, 0)
        try:
            yield
        finally:
            self._count(-1, 0)

    def _count(self, waiting: int, running: int) -> None:
        for stopwatch in self._stopwatches:
            stopwatch.count(waiting, running)

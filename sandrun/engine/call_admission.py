"""What stands before one agent call: it waits for `limits`, asks the breaker, and tells it how the call went."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext

from sandrun.breaker.account import Account
from sandrun.breaker.circuit import Breaker
from sandrun.breaker.tickets import Ticket
from sandrun.durations import format_duration
from sandrun.engine.execution import NodeExecution
from sandrun.engine.layers.expectations import Expectations
from sandrun.engine.slot import Slot
from sandrun.errors import Failure
from sandrun.events import NodeActivity
from sandrun.nodes.agent.spec import AgentNode
from sandrun.providers.registry import BUILT_IN

_POLL_SECONDS = 0.05


class Gate:
    def __init__(self, execution: NodeExecution, spec: AgentNode, expected: Expectations, slot: Slot) -> None:
        self._execution, self._attempt = execution, execution.attempt
        self._spec, self._checks, self._slot = spec, expected, slot
        self._name, folder = str(spec.agent), execution.attempt.recorder.folder
        self._home = folder.path.parent.parent
        limits = self._attempt.loaded.workflow.limits.get(self._name)
        self._ticket = Ticket(self._home, self._name, limits, folder.id) if limits else None
        self._breaker = self._find_breaker()
        self._waiting_since: float | None = None
        self._said: set[str] = set()

    @asynccontextmanager
    async def admitting(self) -> AsyncIterator[bool]:
        """Around one call. Yields whether it waited, in which time other nodes ran."""
        try:
            await self._wait_for_turn()
            with self._calling() if self._attempt.options.tells_breaker else nullcontext():
                yield self._waiting_since is not None
        finally:
            self._release()

    def _release(self) -> None:
        if self._ticket:
            self._ticket.release()

    def _find_breaker(self) -> Breaker:
        spec, scope, text = self._spec, self._checks.scope, self._checks.render.text
        declared, env = scope.file.loaded.workflow.providers.get(self._name), scope.whole_env
        cli = BUILT_IN.get(declared.format if declared else self._name)
        account = Account(
            cli.cli_home(env) if cli and cli.cli_home else None,
            env,
            scope.env,
            [text(item, "command") for item in declared.command] if declared else [],
            [text(item, "args") for item in spec.args],
        )
        model = text(spec.model, "model") if spec.model else ""
        return Breaker(self._home, self._name, model, account, self._attempt.recorder.masker.mask_text)

    async def _wait_for_turn(self) -> None:
        while True:
            # To fail now would stop the run, and with it the probe, so the breaker would never close.
            while probe := self._own_probe():
                self._slot.give_up()
                self._say_waiting(f"waiting for this run's probe of {self._name}, whose breaker is open")
                await probe.wait()
            self._check()
            await (self._take_place(self._ticket) if self._ticket else self._slot.take())
            if self._waiting_since is None:
                return
            self._breaker = self._find_breaker()  # The login may have changed meanwhile.
            if not self._own_probe():
                break
            self._release()
        if self._checks.scope.failure_scope.is_stopping:
            await asyncio.Future()  # The cancellation is on its way.
        self._check()
        waited = asyncio.get_running_loop().time() - self._waiting_since
        self._say(f"its turn came after {format_duration(waited)}")

    def _own_probe(self) -> asyncio.Event | None:
        return self._attempt.probes.get(self._breaker.key) if self._attempt.probes else None

    def _check(self) -> None:
        """Raises if the call could not start, however long it waited."""
        if spent := self._attempt.ledger.error(self._attempt.loaded.workflow.budget):
            raise spent
        if self._attempt.options.heeds_breaker and not self._own_probe():
            self._breaker.check()

    async def _take_place(self, ticket: Ticket) -> None:
        """Only the first of a run's calls stands in the shared line, so runs take turns however many each has."""
        waiters = self._attempt.waiters[self._name]
        waiters.append(is_first := asyncio.Event())
        try:
            if len(waiters) > 1:
                self._slot.give_up()
                self._say_waiting_for_limits("other calls have waited longer")
                await is_first.wait()
            await self._stand_in_line(ticket)
        except OSError as error:
            ticket.release()
            message = f"`limits` does not hold for this call, as {error.filename or self._home}: {error.strerror}"
            self._attempt.warn(message, self._execution.path)
            await self._slot.take()
        finally:
            waiters.remove(is_first)
            if waiters:
                waiters[0].set()

    async def _stand_in_line(self, ticket: Ticket) -> None:
        """A place is never held while waiting for a slot, as that would hold up the other runs."""
        keeps_slot = False
        while True:
            self._check()
            if obstacle := ticket.obstacle(takes_place=not self._slot.must_wait):
                if not keeps_slot:
                    self._slot.give_up()
                self._say_waiting_for_limits(obstacle)
                await asyncio.sleep(_POLL_SECONDS)
            elif self._slot.must_wait:
                ticket.release()
                await self._slot.take()
                keeps_slot = True  # It is back at the front. Else it might never have a slot and a place at once.
            else:
                return await self._slot.take()

    def _say_waiting_for_limits(self, obstacle: str) -> None:
        self._say_waiting(f"waiting for its turn under `limits.{self._name}`: {obstacle}")

    def _say_waiting(self, message: str) -> None:
        if self._waiting_since is None:
            self._waiting_since = asyncio.get_running_loop().time()
        if message not in self._said:
            self._said.add(message)
            self._say(message)

    def _say(self, message: str) -> None:
        self._attempt.recorder.emit(NodeActivity(**self._execution.identity, kind="waiting", message=message))

    @contextmanager
    def _calling(self) -> Iterator[None]:
        breaker, attempt = self._breaker, self._attempt
        if is_probe := attempt.options.heeds_breaker and breaker.admit():
            attempt.probes[breaker.key] = asyncio.Event()
            message = f"the breaker for {self._name} is open, and this call is its probe"
            attempt.warn(message, self._execution.path, level="info")
        try:
            yield
        except Failure as failure:
            breaker.note_failure(failure.info)
            raise
        except asyncio.CancelledError:
            if is_probe:
                breaker.return_probe()
            raise
        else:
            breaker.note_success()
        finally:
            if is_probe:
                attempt.probes.pop(breaker.key).set()

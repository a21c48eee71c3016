"""Decides which agent of a node is called, with which session, and whether and when the call may start.

A node with `agent: [a, b]` tries each in turn, and the next takes over when a failure is the provider's fault. Before
each call, the node asks the `Ledger` whether budget is left, waits for its turn under `limits`, and asks the circuit
breaker. Afterwards it tells the breaker how the call went. While it waits, it gives up its `max_parallel` slot, so that
nodes with other providers can run.
"""

import asyncio
import math
import shutil
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from sandrun.breaker.account import Account
from sandrun.breaker.circuit import Breaker
from sandrun.durations import format_duration
from sandrun.engine.concurrency import Slot
from sandrun.engine.execution import NodeExecution
from sandrun.engine.results import Result
from sandrun.engine.scope import Scope
from sandrun.engine.watching import WatchedWork
from sandrun.errors import PROVIDERS_FAULTS, AgentError, Failure
from sandrun.event_values import Usage
from sandrun.events import NodeActivity
from sandrun.nodes.agent.spec import AgentNode, agents_of, continues_last_round, session_of
from sandrun.nodes.leaf import EarlierSession, Facts
from sandrun.providers.registry import BUILT_IN, CLIS, ECHO

if TYPE_CHECKING:
    from sandrun.breaker.tickets import Ticket

_CAUSE_CHARACTERS = 200
_POLL_SECONDS = 0.05


def choices_for(execution: NodeExecution, scope: Scope) -> list[AgentNode]:
    """Returns the node's settings for each agent of its list, in the order in which they are tried.

    A backup whose CLI is not installed is left out.
    """
    agents = agents_of(execution.node)
    if len(agents) < 2:
        return agents
    source = _session_source(execution, scope)
    if source:  # A session can go on only with the provider that holds it.
        agents = [spec for spec in agents if spec.agent == source.facts.agent] or agents
    first, *backups = agents
    path = scope.whole_env.get("PATH")
    installed = [spec for spec in backups if spec.agent not in CLIS or shutil.which(str(spec.agent), path=path)]
    return [first, *installed]


class Failover:
    """Hands one execution on from agent to agent of its list, and keeps what their calls have used."""

    def __init__(self, execution: NodeExecution) -> None:
        self._execution = execution
        self._failed: list[tuple[Failure, Facts, str | None]] = []
        """Each failed call, with its facts and its log folder."""
        self.used = Usage()

    def hand_over(self, failure: Failure, backups: Sequence[AgentNode]) -> None:
        """Returns if the first of `backups` is to take over, and else raises the node's failure."""
        execution = self._execution
        if not execution.node.backups or failure.info.kind not in PROVIDERS_FAULTS or execution.blocks_resume:
            raise failure
        self._failed.append((failure, execution.result.facts, execution.folder))
        if backups:
            self._say(failure, f"{backups[0].agent} takes over")
            return
        # The node fails as the agent did that can be tried again first, since a retry waits for that.
        soonest, facts, folder = min(self._failed, key=lambda call: _can_be_tried_at(call[0]))
        if soonest is not failure:
            self._say(failure, "no other agent is left")
        execution.result.facts = replace(facts)
        execution.folder = folder
        raise soonest

    def _say(self, failure: Failure, what_now: str) -> None:
        execution = self._execution
        error = failure.info
        cause = " ".join(error.cause.split())
        cause = execution.attempt.recorder.masker.clip(cause, _CAUSE_CHARACTERS)
        # `test --from-run` reads a handover from this wording.
        message = f"{execution.result.facts.agent} failed ({error.kind}), and {what_now}: {cause}"
        execution.attempt.warn(message, execution.path)


def _can_be_tried_at(failure: Failure) -> float:
    if not failure.info.retryable:
        return math.inf
    return failure.info.retry_at or 0


def earlier_session(execution: NodeExecution, scope: Scope, provider: str | None) -> EarlierSession | None:
    """Returns the session that the node carries on, or None if it starts a new one."""
    session = session_of(execution.node)
    source = _session_source(execution, scope)
    if session is None or source is None:
        return None
    if provider == ECHO and source.status == "succeeded":
        return None  # `echo` has no memory, and stands in for any agent.
    if scope.loops.backlog_turn and source.facts.agent and not source.facts.stdout:
        return None  # Its call was made by an earlier run of the backlog, which has the session.
    session_id = source.facts.session_id
    if session_id is None:
        message = f"there is no session to carry on: `{session.source}` ({source.status}) left none"
        hint = None
        if source.reused:
            hint = f"if the run was imported, resume with --from {scope.file.loaded.graph.named[session.source].id}"
        raise AgentError(message, hint=hint, retryable=False)
    return EarlierSession(session_id, execution.attempt.admission.ledger.session_totals.get(session_id, Usage()))


def _session_source(execution: NodeExecution, scope: Scope) -> Result | None:
    """Returns the result of the node whose session this one carries on."""
    session = session_of(execution.node)
    if session is None:
        return None
    source = scope.file.loaded.graph.named[session.source]
    if not continues_last_round(execution.node, source):
        return scope.results.get(source.id, Result("skipped"))
    if scope.loops.last_round is None:
        return None  # The first round starts the session.
    return scope.loops.last_round.get(source.id, Result("skipped"))


class CallAdmission:
    """Admits one call of one agent."""

    def __init__(self, execution: NodeExecution, spec: AgentNode, watched: WatchedWork, slot: Slot) -> None:
        self._execution = execution
        self._attempt = execution.attempt
        self._spec = spec
        self._watched = watched
        self._slot = slot
        self._provider = str(spec.agent)
        self._home = self._attempt.recorder.folder.home
        self._ticket = self._make_ticket()
        self._breaker = self._find_breaker()
        self._waiting_since: float | None = None
        self._reasons_given: set[str] = set()

    @asynccontextmanager
    async def admitting(self) -> AsyncIterator[bool]:
        """Surrounds the call. It yields whether the call had to wait, in which time other nodes may have run."""
        try:
            await self._wait_for_turn()
            has_waited = self._waiting_since is not None
            if self._attempt.options.tells_breaker:
                with self._reporting_to_breaker():
                    yield has_waited
            else:
                yield has_waited
        finally:
            self._release_ticket()

    def _make_ticket(self) -> "Ticket | None":
        limits = self._attempt.loaded.workflow.limits.get(self._provider)
        if not limits:
            return None
        from sandrun.breaker.tickets import Ticket  # Only a workflow with `limits` loads this.

        return Ticket(self._home, self._provider, limits, self._attempt.recorder.folder.id)

    def _release_ticket(self) -> None:
        if self._ticket:
            self._ticket.release()

    def _find_breaker(self) -> Breaker:
        scope = self._watched.scope
        render = self._watched.render
        env = scope.whole_env
        declared = scope.file.loaded.workflow.providers.get(self._provider)
        if declared:
            cli = BUILT_IN.get(declared.format)
            command = [render.text(word, "command") for word in declared.command]
        else:
            cli = BUILT_IN.get(self._provider)
            command = []
        cli_home = cli.cli_home(env) if cli and cli.cli_home else None
        args = [render.text(word, "args") for word in self._spec.args]
        account = Account(cli_home, env, scope.env.declared, command, args)
        model = render.text(self._spec.model, "model") if self._spec.model else ""
        return Breaker(self._home, self._provider, model, account, self._attempt.recorder.masker.mask_text)

    async def _wait_for_turn(self) -> None:
        while True:
            await self._wait_for_probe()
            self._raise_if_refused()
            if self._ticket:
                await self._wait_for_limits(self._ticket)
            else:
                await self._slot.take()
            if self._waiting_since is None:
                return
            self._breaker = self._find_breaker()  # The login may have changed during the wait.
            if not self._running_probe():
                break
            self._release_ticket()
        if self._watched.scope.failure_scope.is_stopping:
            await asyncio.Future()  # The node is about to be cancelled, so it must not start its call.
        self._raise_if_refused()
        waited = asyncio.get_running_loop().time() - self._waiting_since
        self._say(f"its turn came after {format_duration(waited)}")

    async def _wait_for_probe(self) -> None:
        """Waits while another node of this run makes the probe, which is the one call that an open breaker lets by.

        To fail now would cancel the probe along with the run.
        """
        while probe := self._running_probe():
            self._slot.give_up()
            self._say_waiting(f"waiting for this run's probe of {self._provider}, whose breaker is open")
            await probe.wait()

    def _running_probe(self) -> asyncio.Event | None:
        if not self._attempt.admission.probes:  # The key takes some work, which a run with no probe is spared.
            return None
        return self._attempt.admission.probes.get(self._breaker.key)

    def _raise_if_refused(self) -> None:
        """Raises if the budget or the breaker would refuse the call, however long it waited."""
        over_budget = self._attempt.admission.budget_error()
        if over_budget:
            raise over_budget
        if self._attempt.options.heeds_breaker and not self._running_probe():
            self._breaker.check()

    async def _wait_for_limits(self, ticket: "Ticket") -> None:
        """Waits for a place under `limits` and a slot, behind this run's earlier calls to the provider.

        Only a run's first waiting call joins the shared queue, so runs take turns however many calls each has.
        """
        waiters = self._attempt.admission.waiters[self._provider]
        is_first = asyncio.Event()
        waiters.append(is_first)
        try:
            if len(waiters) > 1:
                self._slot.give_up()
                self._say_waiting_for_limits("other calls have waited longer")
                await is_first.wait()
            await self._wait_in_shared_queue(ticket)
        except OSError as error:
            ticket.release()
            message = f"`limits` does not hold for this call, as {error.filename or self._home}: {error.strerror}"
            self._attempt.warn(message, self._execution.path)
            await self._slot.take()
        finally:
            waiters.remove(is_first)
            if waiters:
                waiters[0].set()

    async def _wait_in_shared_queue(self, ticket: "Ticket") -> None:
        """Gets both a place under `limits` and a slot.

        The place is never held while waiting for the slot, as that would hold up other runs.
        """
        keeps_slot = False
        while True:
            self._raise_if_refused()
            obstacle = ticket.obstacle(takes_place=not self._slot.must_wait)
            if obstacle:
                if not keeps_slot:
                    self._slot.give_up()
                self._say_waiting_for_limits(obstacle)
                await asyncio.sleep(_POLL_SECONDS)
            elif self._slot.must_wait:
                ticket.release()
                await self._slot.take()
                # The ticket returns to the front. If it gave up the slot again, it might never have both at once.
                keeps_slot = True
            else:
                await self._slot.take()
                return

    @contextmanager
    def _reporting_to_breaker(self) -> Iterator[None]:
        breaker = self._breaker
        is_probe = self._attempt.options.heeds_breaker and breaker.admit()
        if is_probe:
            self._attempt.admission.probes[breaker.key] = asyncio.Event()
            message = f"the breaker for {self._provider} is open, and this call is its probe"
            self._attempt.warn(message, self._execution.path, level="info")
        try:
            yield
        except Failure as failure:
            breaker.record_failure(failure.info)
            raise
        except asyncio.CancelledError:
            if is_probe:
                breaker.return_probe()
            raise
        else:
            breaker.record_success()
        finally:
            if is_probe:
                self._attempt.admission.probes.pop(breaker.key).set()

    def _say_waiting_for_limits(self, obstacle: str) -> None:
        self._say_waiting(f"waiting for its turn under `limits.{self._provider}`: {obstacle}")

    def _say_waiting(self, reason: str) -> None:
        if self._waiting_since is None:
            self._waiting_since = asyncio.get_running_loop().time()
        if reason not in self._reasons_given:
            self._reasons_given.add(reason)
            self._say(reason)

    def _say(self, message: str) -> None:
        self._attempt.recorder.emit(NodeActivity(**self._execution.identity, kind="waiting", message=message))

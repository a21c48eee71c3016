"""`agent: [a, b]` and `session`: which providers a node tries, and when the next one takes over."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace

from sandrun.engine.execution import NodeExecution
from sandrun.engine.results import Result
from sandrun.engine.scope import Scope
from sandrun.errors import AgentError, Failure
from sandrun.events import Notice, Usage
from sandrun.nodes.agent.spec import AgentNode, agents_of, continues_last_round, session_of
from sandrun.nodes.contexts import EarlierSession, Facts
from sandrun.providers.registry import CLIS

_PROVIDERS_FAULTS = ("auth", "quota", "rate_limit", "server", "network")


def choices_for(execution: NodeExecution, scope: Scope) -> list[AgentNode]:
    """The node as each provider gets it. A session can go on only with the provider that holds it."""
    agents = agents_of(execution.node)
    if len(agents) < 2:
        return agents
    source, path = _session_source(execution, scope), scope.whole_env.get("PATH")
    first, *rest = [each for each in agents if source and each.agent == source.facts.agent] or agents
    return [first, *(each for each in rest if each.agent not in CLIS or shutil.which(str(each.agent), path=path))]


class Calls:
    """The calls of one execution so far."""

    def __init__(self, execution: NodeExecution) -> None:
        self._execution = execution
        self.failures: list[tuple[Failure, Facts, str | None]] = []
        self.used = Usage()

    def hand_over(self, failure: Failure, rest: Sequence[AgentNode]) -> None:
        """Returns if the first of `rest` is to take over, and else raises the node's failure."""
        execution, error = self._execution, failure.info
        if not execution.node.backups or error.kind not in _PROVIDERS_FAULTS or execution.blocks_resume:
            raise failure
        self.failures.append((failure, execution.result.facts, execution.folder))
        if rest:
            self._say(failure, f"{rest[0].agent} takes over")
            return
        soonest, facts, folder = min(self.failures, key=lambda each: _can_be_tried_at(each[0]))
        if soonest is not failure:
            self._say(failure, "no other agent is left")
        execution.result.facts, execution.folder = replace(facts), folder
        raise soonest

    def _say(self, failure: Failure, what_now: str) -> None:
        error, recorder = failure.info, self._execution.attempt.recorder
        cause = recorder.masker.clip(" ".join((error.reported or error.detail or error.message).split()), 200)
        message = f"{self._execution.result.facts.agent} failed ({error.kind}), and {what_now}: {cause}"
        recorder.emit(Notice(message=message, path=self._execution.path))


def _can_be_tried_at(failure: Failure) -> float:
    return (failure.info.retry_at or 0) if failure.info.retryable else math.inf


def _session_source(execution: NodeExecution, scope: Scope) -> Result | None:
    """The result of the node whose session it carries on. None if it starts a new one."""
    if (session := session_of(execution.node)) is None:
        return None
    source = scope.file.loaded.graph.named[session.source]
    results = scope.loops.last_round if continues_last_round(execution.node, source) else scope.results
    return None if results is None else results.get(source.id, Result("skipped"))


def earlier_session(execution: NodeExecution, scope: Scope, provider: str | None) -> EarlierSession | None:
    if not (session := session_of(execution.node)) or (source := _session_source(execution, scope)) is None:
        return None
    if provider == "echo" and source.status == "succeeded":
        return None  # It has no memory, and stands in for any agent.
    if (session_id := source.facts.session_id) is None:
        message = f"there is no session to carry on: `{session.source}` ({source.status}) left none"
        again = scope.file.loaded.graph.named[session.source].id
        hint = f"if the run was imported, resume with --from {again}" if source.reused else None
        raise AgentError(message, hint=hint, retryable=False)
    return EarlierSession(session_id, execution.attempt.ledger.session_totals.get(session_id, Usage()))

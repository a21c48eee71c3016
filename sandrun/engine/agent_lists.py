"""`agent: [a, b]` and `session`: which providers a node tries, and when the next one takes over."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace

from sandrun.engine.execution import NodeExecution
from sandrun.engine.results import Result
from sandrun.engine.scope import Scope
from sandrun.errors import AgentError, Failure
from sandrun.events import Usage
from sandrun.nodes.agent.spec import AgentNode, agents_of, continues_last_round, session_of
from sandrun.nodes.contexts import EarlierSession, Facts
from sandrun.providers.registry import CLIS

PROVIDERS_FAULTS = ("auth", "quota", "rate_limit", "server", "network")
"""The kinds of error that are the provider's fault, and say nothing about the task."""
_CAUSE_CHARACTERS = 200


def choices_for(execution: NodeExecution, scope: Scope) -> list[AgentNode]:
    """Returns the node as each of its providers gets it, in the order in which they are tried."""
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


class Calls:
    """The calls that one execution has made to the agents of its list."""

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
        cause = " ".join((error.reported or error.detail or error.message).split())
        cause = execution.attempt.recorder.masker.clip(cause, _CAUSE_CHARACTERS)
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
    if provider == "echo" and source.status == "succeeded":
        return None  # `echo` has no memory, and stands in for any agent.
    session_id = source.facts.session_id
    if session_id is None:
        message = f"there is no session to carry on: `{session.source}` ({source.status}) left none"
        hint = None
        if source.reused:
            hint = f"if the run was imported, resume with --from {scope.file.loaded.graph.named[session.source].id}"
        raise AgentError(message, hint=hint, retryable=False)
    return EarlierSession(session_id, execution.attempt.ledger.session_totals.get(session_id, Usage()))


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

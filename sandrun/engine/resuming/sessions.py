"""Refuses to resume an imported run that is sure to need a session which stayed on the other machine."""

from collections.abc import Collection

from sandrun.engine.context import AttemptContext
from sandrun.errors import ResumeError
from sandrun.nodes.agent.checks import continues_last_round
from sandrun.nodes.agent.spec import session_of


def refuse_lost_sessions(attempt: AttemptContext, reused: Collection[str]) -> None:
    """`reused` are the keys that a rehearsal reused. A node that only may run is left to fail when it does."""
    nodes, records = attempt.loaded.graph.nodes, attempt.history.records
    ended = {each.event.node for each in records.values() if each.is_settled}
    kept = (each.event for key, each in records.items() if key in reused and each.event.status == "succeeded")
    without = {each.node for each in kept if each.kind == "agent" and each.agent != "echo" and not each.session_id}
    for node in nodes.values():
        session = session_of(node)
        if session and (source := node.id.removesuffix(node.name) + session.source) in without:
            is_in_doubt = any(each.id in ended or each.spec.when or each.section == "branch" for each in node.lineage)
            if not (is_in_doubt or continues_last_round(node, nodes[source])):
                fix = f"To begin a new one:  sandrun resume {attempt.recorder.folder.id} --from {source}"
                raise ResumeError(f"{node.id} carries on the session of {source}, which the import did not bring", fix)

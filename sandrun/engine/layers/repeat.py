"""`repeat`: a node round after round, until it is done."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Mapping
from dataclasses import replace

from sandrun.engine.execution import NodeExecution
from sandrun.engine.results import Result
from sandrun.engine.scope import Scope
from sandrun.errors import RepeatLimitError
from sandrun.events import LoopSized, lasting
from sandrun.execution_id import Round
from sandrun.text import plural


async def rounds_of(loop: NodeExecution, scope: Scope) -> AsyncGenerator[NodeExecution, None]:
    """Yields each round for the caller to run, then reads its result to decide whether another follows."""
    node = loop.node
    assert node.spec.repeat
    loop.start()
    members = frozenset(each.id for each in node.walk() if node.encloses(each))
    spent_before = loop.attempt.history.spent_rounds.get(loop.key, 0)
    loop.attempt.recorder.emit(LoopSized(**loop.identity, size=spent_before + node.spec.repeat.max))
    last_round: Mapping[str, Result] | None = None
    upstream_version = scope.upstream_version
    counted = unchanged = 0
    try:
        for number in itertools.count(1):
            previous = last_round and loop.attempt.views(members, last_round, scope.file)
            round_scope = loop.inner(scope).one_pass(Round(number), iteration={"number": number, "previous": previous})
            round_scope = replace(round_scope, upstream_version=upstream_version, last_round=last_round)
            last_round = round_scope.results.maps[0]
            yield (one_round := NodeExecution(loop.attempt, node, round_scope, "round", node.spec.kind))
            result = one_round.result
            result.raise_unless_ended_well()
            # Rounds that an earlier attempt ran out of do not count against this one.
            if not (result.reused and number <= spent_before):
                # A round that failed halfway may have made its changes then.
                has_changed = lasting(result.changes) or loop.attempt.history.changes.get(one_round.key)
                counted, unchanged = counted + 1, 0 if has_changed else unchanged + 1
            if _is_done(loop, round_scope, result) or _ends_at_limit(loop, result, counted, unchanged):
                break
            upstream_version = result.version
            await asyncio.sleep(0)
    finally:
        # What comes after the loop reads its last round.
        if last_round:
            loop.result.facts = replace(last_round[node.id].facts)
            scope.results.update({node_id: each for node_id, each in last_round.items() if node_id != node.id})
    loop.result.status, loop.result.output = "succeeded", result.output


def _ends_at_limit(loop: NodeExecution, last: Result, rounds: int, unchanged: int) -> bool:
    """Whether the loop is at its limit and may succeed there. At a limit where it may not, this raises."""
    repeat = loop.node.spec.repeat
    assert repeat
    missed = None if repeat.until else last.facts.missed_signal
    hint = missed and f"the last round's completion signal did not count, as {missed}"
    if rounds >= repeat.max:
        goal = f"`{repeat.until.strip()}` coming true" if repeat.until else "an agent's completion signal"
        reason = f"the loop reached its max of {plural(repeat.max, 'round')} without {goal}"
    elif repeat.patience and unchanged >= repeat.patience:
        reason = f"{plural(unchanged, 'round')} in a row left the git tree unchanged (`patience`)"
        raise RepeatLimitError(reason, hint=hint)
    else:
        return False
    if repeat.on_max != "succeed":
        raise RepeatLimitError(reason, hint=hint)
    loop.attempt.warn(reason, loop.path)
    return True


def _is_done(loop: NodeExecution, round_scope: Scope, result: Result) -> bool:
    assert loop.node.spec.repeat
    until = loop.node.spec.repeat.until
    if until is None:
        return result.facts.completed
    return loop.attempt.renderer(loop.node, round_scope).condition(until, "repeat.until")

"""Runs a block of sibling nodes: each starts the moment that its needs end."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

from sandrun.engine.lanes import Lane, side_by_side
from sandrun.engine.run import Run
from sandrun.engine.scope import Scope
from sandrun.text import digest
from sandrun.workflow.outline import Place


async def run_block(run: Run, places: list[Place], scope: Scope) -> None:
    """Raises the block's first unhandled failure."""
    unmet = {place: len(place.needs) for place in places}
    followers = defaultdict(list)
    for place in places:
        for need in place.needs:
            followers[need].append(place)
    is_cleanup = scope.section == "finally"

    async def run_one(place: Place, lane: Lane) -> None:
        basis = digest(scope.basis, sorted(scope.results[need.id].stamp for need in place.needs))
        result = await run.run_node(run, place, replace(scope, lane=lane, basis=basis))
        for follower in followers[place]:
            # One step of clean-up does not wait on the success of the step above it, unless it says so.
            if not result.unhandled or (is_cleanup and follower.node.needs is None):
                unmet[follower] -= 1
                if not unmet[follower] and not siblings.stopped:
                    siblings.start(partial(run_one, follower))

    async with side_by_side(scope.lane, run.conduct.keep_going or is_cleanup) as siblings:
        for place in places:
            if not place.needs:
                siblings.start(partial(run_one, place))


def last_output(places: list[Place], scope: Scope) -> Any:
    """That of the last node in the file that was not skipped."""
    results = (scope.results[place.id] for place in reversed(places))
    return next((result.output for result in results if result.status != "skipped"), None)

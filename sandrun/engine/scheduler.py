"""Runs a block of sibling nodes: each starts the moment that its needs end."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

from sandrun.engine.context import AttemptContext
from sandrun.engine.failure_scopes import FailureScope, side_by_side
from sandrun.engine.scope import Scope
from sandrun.nodes.leaf import Waiting
from sandrun.text import digest
from sandrun.workflow.graph import GraphNode


async def run_block(attempt: AttemptContext, nodes: list[GraphNode], scope: Scope) -> None:
    """Raises the block's first unhandled failure, or else Waiting if a node waits."""
    unmet = {node: len(node.needs) for node in nodes}
    followers = defaultdict(list)
    for node in nodes:
        for need in node.needs:
            followers[need].append(node)
    is_cleanup = scope.section == "finally"
    waiting: list[GraphNode] = []

    async def run_one(node: GraphNode, failure_scope: FailureScope) -> None:
        upstream_version = digest(scope.upstream_version, sorted(scope.results[need.id].version for need in node.needs))
        own = replace(scope, failure_scope=failure_scope, upstream_version=upstream_version)
        result = await attempt.run_node(attempt, node, own)
        if result.status == "waiting":
            waiting.append(node)
            return
        for follower in followers[node]:
            # One step of clean-up does not wait on the success of the step above it, unless it says so.
            if not result.unhandled or (is_cleanup and follower.spec.needs is None):
                unmet[follower] -= 1
                if not unmet[follower] and not siblings.stopped:
                    siblings.start(partial(run_one, follower))

    async with side_by_side(scope.failure_scope, attempt.options.keep_going or is_cleanup) as siblings:
        for node in nodes:
            if not node.needs:
                siblings.start(partial(run_one, node))
    if waiting:
        raise Waiting


def last_output(nodes: list[GraphNode], scope: Scope) -> Any:
    """That of the last node in the file that was not skipped."""
    results = filter(None, (scope.results.get(node.id) for node in reversed(nodes)))
    return next((result.output for result in results if result.status != "skipped"), None)

"""How often each node of a workflow fails and how long it takes, over its recorded runs."""

import math
from collections.abc import Iterable

from sandrun.events import NodeFinished
from sandrun.light_dataclasses import light_dataclass
from sandrun.records.state import RunState


@light_dataclass
class NodeStats:
    count: int
    failures: int
    failure_rate: float
    p50: float
    p95: float
    p99: float


def node_stats(runs: Iterable[RunState]) -> dict[str, NodeStats]:
    """Counts what a `timeout` is set around: each execution that really ran and came to its own end."""
    samples: dict[str, list[NodeFinished]] = {}
    for run in runs:
        for attempt in run.attempts:
            for node, executions in attempt.by_node().items():
                ended = (execution.finished for execution in executions if execution.finished)
                samples.setdefault(node, []).extend(filter(_is_sample, ended))
    return {node: _summarise(ended) for node, ended in samples.items() if ended}


def _is_sample(ended: NodeFinished) -> bool:
    return ended.status in ("succeeded", "failed") and not ended.reused and ended.kind not in ("for_each", "repeat")


def _summarise(ended: list[NodeFinished]) -> NodeStats:
    seconds = sorted(each.seconds for each in ended)
    failures = sum(each.status == "failed" for each in ended)
    p50, p95, p99 = (seconds[math.ceil(len(seconds) * percent / 100) - 1] for percent in (50, 95, 99))
    return NodeStats(len(ended), failures, failures / len(ended), p50, p95, p99)

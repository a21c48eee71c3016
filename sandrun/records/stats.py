"""How often each node of a workflow fails, how long it takes and what it costs, over its recorded runs."""

import math
from collections import defaultdict
from collections.abc import Iterable

from sandrun.events import NodeFinished, Usage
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
    usage: Usage
    """Of all its calls and those of the nodes inside it, also the ones that were cancelled."""


def node_stats(runs: Iterable[RunState]) -> dict[str, NodeStats]:
    """Counts what a `timeout` is set around: each execution that really ran and came to its own end."""
    samples: dict[str, list[NodeFinished]] = {}
    usage: dict[str, Usage] = defaultdict(Usage)
    for run in runs:
        for attempt in run.attempts:
            for call in attempt.usage.values():
                payer: str | None = call.node
                while payer:
                    usage[payer] += call.usage
                    payer = attempt.started.nodes.get(payer)
            for node, executions in attempt.by_node().items():
                ended = (execution.finished for execution in executions if execution.finished)
                samples.setdefault(node, []).extend(filter(_is_sample, ended))
    return {node: _summarise(ended, usage[node]) for node, ended in samples.items() if ended}


def _is_sample(ended: NodeFinished) -> bool:
    return ended.status in ("succeeded", "failed") and not ended.reused and ended.kind not in ("for_each", "repeat")


def _summarise(ended: list[NodeFinished], usage: Usage) -> NodeStats:
    seconds = sorted(each.seconds for each in ended)
    failures = sum(each.status == "failed" for each in ended)
    p50, p95, p99 = (seconds[math.ceil(len(seconds) * percent / 100) - 1] for percent in (50, 95, 99))
    return NodeStats(len(ended), failures, failures / len(ended), p50, p95, p99, usage)

"""10,000 calls that succeed, fail, time out and are cancelled, with the runner watched all the while."""

import json
import time
from collections import Counter
from contextlib import suppress
from itertools import pairwise

import psutil

from tests.benchmarks.bench import MIB, Row

GROUPS = 2000


def _workflow(bench):
    nodes = {
        "answers": {"prompt": "answer"},
        "leaves-a-daemon": {"prompt": "daemon"},
        "times-out": {"prompt": "sleep 1000", "idle_timeout": "30ms", "on_error": "continue"},
        "pair": {
            "nodes": {"cancelled": {"prompt": "sleep 1000"}, "fails": {"needs": [], "prompt": "fail /dev/null"}},
            "on_error": "continue",
        },
    }
    group = {"for_each": f"range({GROUPS})", "max_parallel": 6, "nodes": nodes, "output": ""}
    return bench.sandrun("soak", {"soak": group}, max_parallel=12)


def _ours(mark):
    """Every process of the run, wherever it has gone."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("SOAK") == mark:
                yield process


def soak(bench):
    bench.forget_runs()
    runner, samples = bench.start(_workflow(bench), env={"SOAK": str(bench.root)}), []
    while runner.poll() is None:
        time.sleep(0.5)
        with suppress(psutil.Error):
            process = psutil.Process(runner.pid)
            below = process.children(recursive=True)
            zombies = {each.pid for each in below if each.status() == psutil.STATUS_ZOMBIE}
            samples.append((process.memory_info().rss / MIB, process.num_fds(), len(below), zombies))
    (journal,) = bench.records.glob("runs/*/events.jsonl")
    events = map(json.loads, journal.read_text().splitlines())
    endings = Counter(
        (event["error"] or {}).get("type", event["status"])
        for event in events
        if event["type"] == "node_finished" and event["kind"] == "agent"
    )
    assert runner.returncode == 0 and endings.total() == 5 * GROUPS, endings
    memory, descriptors, processes, zombies = zip(*(sample for sample in samples if sample[0]), strict=True)
    mix = ", ".join(f"{count:,} {ending}" for ending, count in endings.items())
    # A zombie that is there in two samples was not being reaped.
    left = len([*_ours(str(bench.root))]) + sum(len(one & other) for one, other in pairwise(zombies))
    yield Row("Soak: processes and zombies left", f"{mix}; at most {max(processes)} processes", left, 0, "left")
    first, last = (max(part) for part in (descriptors[: len(descriptors) // 4], descriptors[-len(descriptors) // 4 :]))
    yield Row(
        "Soak: descriptors", f"at most {first} in the first quarter, {last} in the last", last - first, 24, "more"
    )
    early, late = memory[len(memory) // 10], max(memory)
    yield Row("Soak: memory", f"{early:.0f} MiB after a tenth, {late:.0f} MiB at most", late - early, 20, "MiB more")

"""How soon a run ends once a real CLI has met a fault that no retry can mend."""

import statistics
import sys
import time

import pytest

from tests.benchmarks.bench import Row
from tests.support.agents import one_agent
from tests.support.project import CLIS, Project
from tests.support.real_clis import RealCli

FAULTS = {"bad_key": "auth", "spent_credit": "quota", "unknown_model": "request"}


def hopeless_calls(bench):
    for name in CLIS:
        (root := bench.root / f"hopeless-{name}").mkdir()
        project = Project(root)
        project.init_git()
        try:
            cli = RealCli(project, name)
        except pytest.skip.Exception as reason:
            print(f"{name} is not measured: {reason}", file=sys.stderr)
            continue
        seconds = {fault: statistics.median(_to_exit(cli, fault) for _ in range(bench.rounds)) for fault in FAULTS}
        project.close()
        figures = "; ".join(f"{fault.replace('_', ' ')} {each:.2f} s" for fault, each in seconds.items())
        yield Row(f"The API's first refusal to exit, {name}", figures, max(seconds.values()), 2, "s")


def _to_exit(cli, fault):
    ran = cli.run([{"fault": fault}], one_agent())
    ended = time.time()
    assert ran.exits(1).error["kind"] == FAULTS[fault], ran.err
    return ended - cli.answers[0][0]

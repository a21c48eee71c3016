"""Measures sandrun beside Sandcastle and bare baselines. Exits 1 if a target is missed."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.bench import Bench
from tests.benchmarks.cases import CASES
from tests.benchmarks.container import container

usual = [case.__name__ for case in CASES]
by_name = {case.__name__: case for case in (*CASES, container)}
parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
parser.add_argument("cases", nargs="*", metavar="CASE", help=f"`container`, or by default all of: {', '.join(usual)}")
parser.add_argument("--rounds", type=int, default=5)
arguments = parser.parse_args()
if unknown := set(arguments.cases) - set(by_name):
    parser.error(f"there is no case {', '.join(unknown)}")

missed = False
with tempfile.TemporaryDirectory() as scratch:
    bench = Bench(Path(scratch).resolve(), arguments.rounds)
    print("| Case | Measured | Result |\n|---|---|---|")
    for name in arguments.cases or usual:
        for row in by_name[name](bench):
            print(f"| {row.case} | {row.figures} | {round(row.result, 3):.3g} {row.unit} |", flush=True)
            if row.result > row.target:
                print(f"{row.case}: over its target of {row.target:.3g}", file=sys.stderr)
                missed = True
sys.exit(missed)

"""What the queue adds when many worktrees land on one branch."""

import os
import shutil

from tests.benchmarks.bench import Row

ITEMS, CHECK_SECONDS = 20, 1


def landing(bench):
    """All items start at once, so each but the first to land must be checked once more, and those checks take turns."""
    together = [_land(bench, ITEMS) for _ in range(min(bench.rounds, 3))]
    seconds, checks = sorted(together)[len(together) // 2][0], max(checks for _, checks in together)
    bound = ITEMS * CHECK_SECONDS
    figures = f"{seconds:.1f} s; the checks that must take turns need {bound} s"
    yield Row(f"{ITEMS} items land, with a check of {CHECK_SECONDS} s", figures, seconds / bound, 1.15, "times that")
    yield Row("Their further checks", f"{checks} checks in all", checks - ITEMS, ITEMS - 1, "further checks")
    _, checks = _land(bench, 1, check_seconds=0)
    yield Row("The same, one after another", f"{checks} checks in all", checks - ITEMS, 0, "further checks")


def _land(bench, at_once, check_seconds=CHECK_SECONDS):
    """Returns the seconds, and how many checks have run."""
    repo, checks = bench.root / "landing", bench.root / "checks"
    shutil.rmtree(repo, ignore_errors=True)
    bench.run(["git", "clone", "--quiet", bench.repo, repo])
    checks.write_text("")
    node = {
        "for_each": f"range({ITEMS})",
        "max_parallel": at_once,
        "prompt": "write item-{{ item }}",
        "check": f"echo >> {checks}; sleep {check_seconds}",
        "repeat": {"max": 2},
        "worktree": {"merge": True},
    }
    seconds = bench.run(bench.sandrun("landing", {"item": node}, max_parallel=ITEMS), cwd=repo).seconds
    assert sum(name.startswith("item-") for name in os.listdir(repo)) == ITEMS
    return seconds, checks.read_text().count("\n")

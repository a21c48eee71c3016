"""What a large repository adds to a run."""

import os
import shutil
import time
from functools import partial

from tests.benchmarks.bench import MIB, Row


def _repository(bench, name, files=0, size=200, tracked=False):
    repo = bench.root / name
    bench.run(["git", "clone", "-q", bench.repo, repo])
    for number in range(files):
        folder = repo / f"part-{number // 2500}" / str(number // 100)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_bytes(os.urandom(size))
    if tracked:
        time.sleep(1)  # git reads a file again and again if it is as new as the index.
        bench.run(["sh", "-ec", "git add .; git -c gc.auto=0 commit -qm files"], cwd=repo)
    return repo


def untracked_data(bench):
    run = bench.sandrun("one", {"call": {"prompt": "answer"}})
    repos = _repository(bench, "clean"), _repository(bench, "data", 1024, MIB)
    clean, beside = bench.medians(*(bench.timed(run, cwd=repo) for repo in repos), rounds=2 * bench.rounds)
    figures = f"{beside:.3f} s; clean tree {clean:.3f} s"
    yield Row("One call beside 1 GB of untracked files", figures, beside / clean, 1.3, "times a clean tree")
    shutil.rmtree(repos[1])


def added_files(bench):
    def adding(count):
        def lap():
            repo = _repository(bench, "adding")
            run = bench.sandrun("add", {"add": {"for_each": f"range({count})", "run": ["touch", "{{ item }}"]}})
            seconds = bench.run(run, cwd=repo).seconds
            shutil.rmtree(repo)
            return seconds

        return lap

    few, many = bench.medians(adding(300), adding(3000), rounds=min(bench.rounds, 3))
    yield Row("3,000 items that each add a file", f"{many:.2f} s; 300 take {few:.2f} s", many / few, 10, "times 300")


def editing_calls(bench):
    def writing(repo, count):
        run = bench.sandrun(f"writing-{count}", {f"call-{i}": {"prompt": f"write {i}.new"} for i in range(count)})

        def lap():
            seconds = bench.run(run, cwd=repo).seconds
            for file in repo.glob("*.new"):
                file.unlink()
            return seconds

        return lap

    small, large = _repository(bench, "small"), _repository(bench, "large", 50_000, tracked=True)
    contenders = [writing(repo, count) for repo in (small, large) for count in (2, 22)]
    *times, status = bench.medians(*contenders, bench.timed(["git", "status"], cwd=large))
    few, many = ((long - short) / 20 for short, long in zip(times[::2], times[1::2], strict=True))
    figures = f"{many:.3f} s; in a small tree {few:.3f} s; warm `git status` {status:.3f} s"
    yield Row("Each further call that edits, among 50,000 files", figures, many / status, 1.3, "times `git status`")
    shutil.rmtree(large)


def many_files(bench):
    tracked, untracked = _repository(bench, "tracked", 50_000, tracked=True), _repository(bench, "untracked", 50_000)
    stale = shutil.copytree(tracked, bench.root / "stale", copy_function=shutil.copy)
    chains = [bench.sandrun(f"chain-{n}", {f"call-{i}": {"prompt": "answer"} for i in range(n)}) for n in (2, 22)]
    for name, repo in (("tracked", tracked), ("untracked", untracked), ("tracked, with stale times", stale)):
        contenders = [*(bench.timed(run, cwd=repo) for run in chains), bench.timed(["git", "status"], cwd=tracked)]
        short, long, status = bench.medians(*contenders)
        each = (long - short) / 20
        figures = f"{each:.3f} s; warm `git status` of 50,000 tracked {status:.3f} s"
        yield Row(f"Each further call among 50,000 files, {name}", figures, each / status, 1.3, "times `git status`")

    sizes = []
    checks = {"run": "true", "expect": {"changes": False}, "for_each": "range(5)"}
    for repo in (tracked, untracked):
        bench.forget_runs()
        run = bench.sandrun("noted", {"checks": checks, "end": {"fail": "No."}})
        for _ in range(3):
            bench.run([*run, "--resume"], code=1, cwd=repo)
        sizes += [journal.stat().st_size / 1000 for journal in bench.records.glob("runs/*/events.jsonl")]
    figures = f"{sizes[1]:.1f} KB; in a clean tree {sizes[0]:.1f} KB"
    yield Row("The journal of 3 attempts among 50,000 untracked files", figures, sizes[1] / sizes[0], 1.3, "times that")

    (tracked / ".git/info/exclude").write_text("vendor\n")
    (tracked / "vendor").mkdir()
    for part in range(8):
        (untracked / f"part-{part}").rename(tracked / f"vendor/part-{part}")
    run = bench.sandrun("tree", {"call": {"prompt": "answer", "worktree": {"copy": ["vendor"]}}})
    add = "git worktree add -q --detach ../bare; cp -a vendor ../bare; git worktree remove --force ../bare"

    def on_a_settled_disk(argv):
        os.sync()  # Or one would pay for writing out the other's files.
        return bench.run(argv, cwd=tracked).seconds

    ours, bare = bench.medians(*(partial(on_a_settled_disk, argv) for argv in (run, ["sh", "-ec", add])))
    figures = f"{ours:.2f} s; `git worktree add`, `cp -a` and `git worktree remove` {bare:.2f} s"
    yield Row("A worktree of 50,000 files, with 20,000 copied", figures, ours / bare, 1.3, "times git and cp")

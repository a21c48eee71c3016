"""What a large repository adds to a run."""

import os
import shutil
import time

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


def many_files(bench):
    tracked, untracked = _repository(bench, "tracked", 50_000, tracked=True), _repository(bench, "untracked", 50_000)
    stale = shutil.copytree(tracked, bench.root / "stale", copy_function=shutil.copy)
    chains = [bench.sandrun(f"chain-{n}", {f"call-{i}": {"prompt": "answer"} for i in range(n)}) for n in (2, 12)]
    for name, repo in (("tracked", tracked), ("untracked", untracked), ("tracked, with stale times", stale)):
        contenders = [*(bench.timed(run, cwd=repo) for run in chains), bench.timed(["git", "status"], cwd=tracked)]
        short, long, status = bench.medians(*contenders, rounds=min(bench.rounds, 3))
        each = (long - short) / 10
        figures = f"{each:.3f} s; warm `git status` of 50,000 tracked {status:.3f} s"
        yield Row(f"Each further call among 50,000 files, {name}", figures, each / status, 1.3, "times `git status`")

    (tracked / ".git/info/exclude").write_text("vendor\n")
    (tracked / "vendor").mkdir()
    for part in range(8):
        (untracked / f"part-{part}").rename(tracked / f"vendor/part-{part}")
    run = bench.sandrun("tree", {"call": {"prompt": "answer", "worktree": {"copy": ["vendor"]}}})
    add = "git worktree add -q --detach ../bare; cp -a vendor ../bare; git worktree remove --force ../bare"
    contenders = bench.timed(run, cwd=tracked), bench.timed(["sh", "-ec", add], cwd=tracked)
    ours, bare = bench.medians(*contenders, rounds=min(bench.rounds, 3))
    figures = f"{ours:.2f} s; `git worktree add`, `cp -a` and `git worktree remove` {bare:.2f} s"
    yield Row("A worktree of 50,000 files, with 20,000 copied", figures, ours / bare, 1.3, "times git and cp")

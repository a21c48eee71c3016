"""Kills a run, with all its processes, in the middle of a git step of sandrun's own."""

from contextlib import suppress

import psutil

from tests.support.project import is_alive, wait_for
from tests.support.repository import in_worktree, status, worktree_folders

WORK = "echo new | tee a tracked.txt z; echo new > m"


def kill_everything(repo, running):
    runner, processes = psutil.Process(running.pid), set()
    # One may fork between the look and its suspension.
    while new := {runner, *runner.children(recursive=True)} - processes:
        processes |= new
        for process in new:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    repo.finish(running)
    wait_for(lambda: not any(is_alive(process.pid) for process in processes))


def with_filter(repo, kind, script):
    """Has git run `script` as it reaches the file `m`, until the switch `go` is flipped."""
    repo.program("in-filter", f"switch go || {{ {script}; }}; cat")
    repo.write(".gitattributes", "m filter=test\n")
    repo.write("m", "old\n")
    repo.commit()
    for key, value in {"clean": "cat", "smudge": "cat", kind: "in-filter", "required": "true"}.items():
        repo.git("config", f"filter.test.{key}", value)


def killed_in(repo, kind, condition):
    with_filter(repo, kind, f"if {condition}; then mark waiting; sleep 1000; fi")
    running = repo.start_run(in_worktree(WORK))
    wait_for(lambda: repo.marks)
    kill_everything(repo, running)
    repo.flip("go")
    return locks(repo)


def locks(repo):
    return list(repo.dir.glob(".git/**/*.lock"))


def has_landed(repo):
    texts = {(repo.dir / name).read_text() for name in ("a", "m", "tracked.txt", "z")}
    return (texts, status(repo), locks(repo), worktree_folders(repo)) == ({"new\n"}, "", [], [])

"""However a run ends, the work in its worktrees is there to resume, and `clean` does not take it."""

import random
import shutil
import signal
from pathlib import Path

import pytest

from tests.support.project import wait_for
from tests.support.repository import branches, files_on, in_worktree, status, worktree_folders


def two_steps(second, **keys):
    steps = {"first": {"run": "mark first; echo 1 > first.txt"}, "second": {"run": second}}
    return {"nodes": {"work": {"worktree": {"merge": True}, "nodes": steps, **keys}}}


@pytest.mark.parametrize("ending", ["failure", "timeout", "SIGINT", "SIGKILL"])
@pytest.mark.slow
def test_every_change_is_kept_and_resume_goes_on_there(repo, ending):
    stop = "exit 1" if ending == "failure" else "sleep 1000"
    script = f"echo line >> second.txt; switch go || {{ mark waiting; {stop}; }}"
    running = repo.start_run(two_steps(script, **{"timeout": "4s"} if ending == "timeout" else {}))
    if ending.startswith("SIG"):
        wait_for(lambda: "waiting" in repo.marks)
        running.send_signal(signal.Signals[ending])
    ran = repo.finish(running)
    (folder,) = worktree_folders(repo)
    assert ran.code != 0 and (ending == "SIGKILL" or f"work: {folder}" in ran.err)
    assert ending.startswith("SIG") or ran.error["worktree"] == str(folder)
    assert str(folder) in repo.sandrun("show", "last").exits(0).out
    assert [(folder / name).read_text() for name in ("first.txt", "second.txt")] == ["1\n", "line\n"]
    assert (status(repo), files_on(repo, "main")) == ("", ["tracked.txt"])

    listed = repo.sandrun("clean", "--keep", "0").exits(0).out
    assert all(text in listed for text in (str(folder), branches(repo)[1], "uncommitted changes", "Removed 0 runs"))
    repo.flip("go")
    # After a kill, nobody knows whether `second` or a person has changed the files since `first` ran.
    repo.resume(*["--accept-changes"] if ending == "SIGKILL" else []).exits(0)
    assert ((repo.dir / "second.txt").read_text(), repo.marks.count("first")) == ("line\nline\n", 1)
    assert (worktree_folders(repo), branches(repo)) == ([], ["main"])


@pytest.mark.slow
def test_a_kill_at_any_git_step_loses_and_doubles_nothing(repo):
    """Each attempt is killed a few git calls further on than the last."""
    kill = 'test $(wc -l < "$SIDE/steps") -ge $(cat "$SIDE/fatal") && kill -KILL $(cat "$SIDE/runner")'
    repo.program("git", f'echo >> "$SIDE/steps"; {kill}; PATH=${{PATH#*:}} exec git "$@"')
    repo.write(".env", "private")
    worktree = {"merge": True, "copy": ".env"}
    node = in_worktree('cp .env "$F"', worktree, for_each=["a", "b"], env={"F": "{{ item }}"})
    repo.write("flow.yaml", {**node, "max_attempts": 100})
    chance, fatal = random.Random(5), 1
    while True:
        (repo.side / "steps").write_text("")
        (repo.side / "fatal").write_text(str(fatal := fatal + chance.randint(1, 3)))
        ran = repo.shell('echo $$ > "$SIDE/runner"; exec sandrun run flow.yaml --resume')
        if ran.code != -signal.SIGKILL:
            break
    (repo.side / "fatal").write_text("9999")
    assert ran.exits(0) and fatal > 15
    assert (files_on(repo, "main"), status(repo)) == (["a", "b", "tracked.txt"], "?? .env\n")
    assert repo.git("rev-list", "--count", "--no-merges", "main") == "3\n"


def gated(worktree):
    workflow = in_worktree("mark ran; echo x >> made", worktree)
    workflow["nodes"]["gate"] = {"run": "switch go"}
    return workflow


@pytest.mark.parametrize(
    ("worktree", "users_script"),
    [
        ({"merge": True}, "git commit -q --amend -m reworded; git switch -q --detach HEAD~"),
        ({"merge": True}, "git reset -q --hard HEAD~"),
        ({"branch": "work"}, "true"),
        ({"branch": "work"}, "git branch -qD work"),
    ],
)
def test_finished_work_is_final_whatever_becomes_of_its_branch(repo, worktree, users_script):
    repo.run(gated(worktree)).exits(1)
    repo.shell(users_script).exits(0)
    tips = repo.git("for-each-ref")
    repo.flip("go")
    assert repo.resume().exits(0).nodes["work"]["reused"]
    assert (repo.marks, repo.git("for-each-ref")) == (["ran"], tips)


@pytest.mark.slow
def test_items_merged_into_a_worktree_that_is_merged_are_reused(repo):
    items = {"run": 'mark ran; touch "$F"', "env": {"F": "{{ item }}"}, "for_each": ["a", "b"]}
    group = {"worktree": {"merge": True}, "nodes": {"items": {**items, "worktree": {"merge": True}}}}
    repo.run({"nodes": {"group": group, "gate": {"run": "switch go"}}}).exits(1)
    repo.flip("go")
    assert repo.resume().exits(0).nodes["group"]["reused"]
    assert (len(repo.marks), files_on(repo, "main")) == (2, ["a", "b", "tracked.txt"])


def test_from_goes_on_from_the_merged_work(repo):
    workflow = two_steps("mark second; cat first.txt >> second.txt")
    workflow["nodes"]["gate"] = {"run": "switch go"}
    repo.run(workflow).exits(1)
    repo.flip("go")
    assert len(repo.resume("--from", "second").exits(0).json["worktrees"][0]["commits"]) == 2
    assert (repo.marks, (repo.dir / "second.txt").read_text()) == (["first", "second", "second"], "1\n1\n")


@pytest.mark.parametrize("loss", ["folder", "clone"])
def test_a_worktree_that_is_gone_is_made_again_with_its_set_up(repo, loss):
    workflow = two_steps("switch go; cat flow.yaml first.txt")
    steps = workflow["nodes"]["work"]["nodes"]
    set_up = {"run": "echo ignored > flow.yaml", "idempotent": True}
    workflow["nodes"]["work"]["nodes"] = {"set-up": set_up, **steps}
    folder = Path(repo.run(workflow).exits(1).error["worktree"])
    if loss == "folder":
        shutil.rmtree(folder)
    else:
        repo.shell('git clone -q --single-branch . "$SIDE/c"; rm -rf .git; mv "$SIDE/c/.git" .').exits(0)
    repo.flip("go")
    assert repo.resume().exits(0).output == "ignored\n1"
    assert len(list(folder.parent.glob("*orphaned*/first.txt"))) == (loss == "clone")


def test_a_handled_failure_keeps_its_worktree_and_merges_nothing(repo):
    script = 'touch "$F"; test "$F" = good'
    workflow = in_worktree(script, for_each=["good", "bad"], env={"F": "{{ item }}"}, on_error="continue")
    workflow["output"] = "{{ nodes.work.results[1].branch }} {{ nodes.work.results[1].error.worktree }}"
    ran = repo.run(workflow).exits(0)
    (folder,) = worktree_folders(repo)
    assert (ran.output, files_on(repo, "main")) == (f"{branches(repo)[1]} {folder}", ["good", "tracked.txt"])
    assert (folder / "bad").exists() and f"work[1: bad]: {folder}" in ran.err


@pytest.mark.slow
def test_a_request_in_a_worktree_is_not_sent_twice(repo, server):
    workflow = two_steps("switch go")
    steps = workflow["nodes"]["work"]["nodes"]
    workflow["nodes"]["work"]["nodes"] = {"post": {"http": {"url": server.url, "method": "POST"}}, **steps}
    repo.run(workflow).exits(1)
    repo.flip("go")
    assert "would repeat post" in repo.resume("--from", "post").exits(2).err
    repo.resume().exits(0)
    assert len(server.requests) == 1


@pytest.mark.slow
def test_clean_removes_only_what_is_clean_and_merged(repo):
    scripts = {
        "untouched": "false",
        "dirty": "touch a; false",
        "unmerged": "touch b; git add b; git commit -qm b; false",
        "merged-by-hand": "touch c; git add c; git commit -qm c; false",
        "succeeded": "touch d",
    }
    nodes = {name: {"run": script, "worktree": True, "on_error": "continue"} for name, script in scripts.items()}
    prefix = f"sandrun/{repo.run({'nodes': nodes}).exits(0).json['run_id']}/"
    repo.git("merge", "--quiet", f"{prefix}merged-by-hand")
    live = repo.start_run(in_worktree("mark in; await go", {"branch": "live"}))
    wait_for(lambda: repo.marks)

    assert "Would remove 2 worktrees" in repo.sandrun("clean", "--dry-run").exits(0).out
    assert len(worktree_folders(repo)) == 5
    listed = repo.sandrun("clean").exits(0).out
    assert sorted(folder.name.split(".")[0] for folder in worktree_folders(repo)) == ["dirty", "unmerged", "work"]
    kept = [prefix + name for name in ("dirty", "succeeded", "unmerged")]
    assert branches(repo) == ["live", "main", *kept]
    assert all(branch in listed for branch in kept) and "commits that main lacks" in listed

    repo.flip("go")
    repo.finish(live).exits(0)
    assert "Removed 1 run; kept 1 with a worktree" in repo.sandrun("clean", "--keep", "0").exits(0).out

"""A worktree's branch gets the work that was asked for and checked, and nothing else."""

import pytest

from sandrun.engine.worktrees.claims import are_fellow_items
from tests.support.agents import SIGNAL, calls, fake_claude, one_agent
from tests.support.repository import files_on, in_worktree, status, worktree_folders


def test_an_agent_that_commits_nothing_fails_and_is_asked_again(repo):
    fake_claude(repo, "switch('go') and open('fix', 'w').close(); answer('I cannot see that issue.')")
    steps = {**one_agent()["nodes"], "test": {"run": "mark test"}}
    error = repo.run({"nodes": {"work": {"worktree": {"branch": "fix"}, "nodes": steps}}}).exits(1).error
    assert (error["type"], error["detail"]) == ("ExpectationError", "I cannot see that issue.")
    repo.flip("go")
    repo.resume().exits(0)
    assert (len(calls(repo)), repo.marks, files_on(repo, "fix")) == (2, ["test"] * 2, ["fix", "tracked.txt"])


@pytest.mark.slow
def test_who_may_commit_nothing(repo):
    fake_claude(repo, f"answer('{SIGNAL}' if 'signal' in prompt else 'no')")
    excused = {
        "signal": {"prompt": "signal"},
        "any": {"expect": {"changes": "any"}},
        "none": {"expect": {"changes": False}},
        "reader": {"permissions": "read-only"},
        "unnamed": {"worktree": True},
    }
    usual = {"agent": "claude", "prompt": "x", "worktree": {"merge": True}, "on_error": "continue"}
    nodes = {name: {**usual, **keys} for name, keys in excused.items()}
    nodes["items"] = {**usual, "prompt": "{{ item }}", "for_each": ["signal", "idle"]}
    ran = repo.run({"nodes": nodes, "output": "{{ [nodes.any.commits == [], nodes.items.results[0].success] }}"})
    assert ran.exits(0).statuses == {**dict.fromkeys(excused, "succeeded"), "items": "failed"}
    assert ran.output == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    "careless",
    [
        "git merge main; git add .",
        "git merge main; git commit -qam x",
        "git rebase main; git add .; git rebase --continue",
    ],
)
def test_conflict_markers_are_not_merged(repo, careless):
    script = f"echo theirs > tracked.txt; cd {repo.dir}; test $(git rev-list --count main) = 1 || exit 0"
    folder = (
        repo.run(in_worktree(f"{script}; echo mine > tracked.txt; git commit -qam mine")).exits(1).error["worktree"]
    )
    repo.shell(careless, cwd=folder, env={"GIT_EDITOR": "true"}).exits(0)
    assert "conflict markers in tracked.txt" in repo.resume().exits(1).error["message"]
    repo.shell("echo both > tracked.txt", cwd=folder)
    repo.resume().exits(0)
    assert repo.git("show", "main:tracked.txt") == "both\n"


def test_a_manual_may_show_conflict_markers(repo):
    repo.run(in_worktree("printf '<<<<<<< HEAD\\na\\n=======\\nb\\n>>>>>>> main\\n' > manual")).exits(0)


@pytest.mark.parametrize("keys", [{}, {"branch": "work"}])
def test_a_commit_dropped_from_the_target_stays_dropped(repo, keys):
    repo.write("bad", "")
    repo.commit()
    drop = f"cd {repo.dir}; git reset -q --hard HEAD~; git commit -q --allow-empty -m mine"
    ran = repo.run(in_worktree(f"touch new; {drop}", {"merge": True, **keys})).exits(0)
    assert (files_on(repo, "main"), status(repo)) == (["new", "tracked.txt"], "")
    assert ran.json["worktrees"][0]["commits"] == repo.git("rev-list", "-1", "main").split()


def test_a_worktree_that_holds_only_a_dropped_commit_has_nothing_to_land(repo):
    repo.write("bad", "")
    repo.commit()
    repo.run(in_worktree(f"git -C {repo.dir} reset -q --hard HEAD~")).exits(0)
    assert (files_on(repo, "main"), worktree_folders(repo)) == (["tracked.txt"], [])


def test_work_that_needs_a_dropped_commit_is_not_merged(repo):
    repo.write("bad", "1")
    repo.commit()
    error = repo.run(in_worktree(f"echo 2 > bad; git -C {repo.dir} reset -q --hard HEAD~")).exits(1).error
    assert "main has dropped" in error["message"] and "rebase --onto main" in error["hint"]
    assert (files_on(repo, "main"), repo.git("-C", error["worktree"], "status", "-s")) == (["tracked.txt"], "")


def test_a_switch_just_before_the_fast_forward_moves_no_other_branch(repo):
    repo.git("branch", "other")
    repo.program("git", 'PATH=${PATH#*:}; [[ $* = *--ff-only* ]] && git switch -q other; exec git "$@"')
    repo.run(in_worktree("touch new")).exits(0)
    assert (files_on(repo, "main"), files_on(repo, "other")) == (["new", "tracked.txt"], ["tracked.txt"])


@pytest.mark.parametrize(
    ("one", "other", "are_fellows"),
    [
        ("a#1[0]", "a#1[1]", True),
        ("a[0]#2", "a[1]#1", True),
        ("a#1[0]", "a#2[1]", False),
        ("a[0]#1", "a[0]#2", False),
        ("a[0]", "b[1]", False),
    ],
)
def test_fellow_items(one, other, are_fellows):
    assert are_fellow_items(one, other) == are_fellows


def in_a_loop(workflow, until):
    return {"nodes": {"loop": {"repeat": {"max": 2, "until": until}, **workflow}}}


def test_items_in_a_loop_share_no_branch_not_even_on_resume(repo):
    items = in_worktree("echo x >> x", {"branch": "{{ item[0] }}"}, for_each=["a1", "a2"], max_parallel=1)
    assert "has the branch a too" in repo.run(in_a_loop(items, "true")).exits(1).error["message"]
    assert "has the branch a too" in repo.resume().exits(1).error["message"]


def test_the_next_round_goes_on_where_a_named_branch_failed(repo):
    task = in_worktree("echo x >> tries; test $(wc -l < tries) = 2", {"branch": "task"}, on_error="continue")
    repo.run(in_a_loop(task, "nodes.work.success")).exits(0)
    assert (repo.git("show", "task:tries"), worktree_folders(repo)) == ("x\nx\n", [])

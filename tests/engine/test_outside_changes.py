"""A result holds only for the files that it saw: what a resume does after the tree was changed from outside."""

import hashlib

import pytest

from tests.support.repository import status

SHELL_AGENT = {"shell": {"command": ["bash", "-ec", "bash -e; echo done"]}}


def agent(script, **keys):
    """An agent that does what its prompt says."""
    return {"agent": "shell", "prompt": script, **keys}


EDIT = agent("mark edit; echo fix >> tracked.txt")
TEST = {"run": "mark test; ! grep -r --include='*.txt' broken ."}
COMMIT = {"run": "mark commit; git add --all; git commit -qm fix"}


def fail_after(repo, **nodes):
    """Runs `nodes`, then a gate that fails only this once."""
    repo.run({"providers": SHELL_AGENT, "nodes": {**nodes, "gate": {"run": "switch go"}}}).exits(1)
    repo.flip("go")
    return repo.take_marks()


def user(repo, script):
    repo.shell(f"set -e; {script}").exits(0)


UPSTREAM_COMMIT = "git stash -q; sed -i 1iheader tracked.txt; git commit -qam upstream"


@pytest.mark.parametrize(
    ("script", "again"),
    [
        ("true", []),
        ("mkdir __pycache__ .pytest_cache; touch __pycache__/a.pyc .pytest_cache/v .tracked.txt.swp", []),
        ("echo mine >> tracked.txt", ["test"]),
        ("touch new.txt", ["test"]),
        ("echo mine >> tracked.txt; git commit -qam mine", ["test"]),
        (f"{UPSTREAM_COMMIT}; git stash pop -q", ["test"]),
        (UPSTREAM_COMMIT, ["edit", "test"]),
        ("git checkout .; echo mine >> tracked.txt", ["edit", "test"]),
        ("rm tracked.txt", ["edit", "test"]),
    ],
)
def test_checks_see_the_present_files_and_only_lost_edits_are_paid_for_again(repo, script, again):
    fail_after(repo, plan=agent("mark plan", permissions="read-only"), edit=EDIT, test=TEST)
    user(repo, script)
    ran = repo.resume().exits(0)
    assert (repo.marks, (repo.dir / "tracked.txt").read_text().count("fix")) == (again, 1)
    assert ("was changed since the last attempt" in ran.err) == bool(again)
    assert all(f"[{node}] runs again" in ran.err for node in again)


def test_a_line_of_the_agents_that_the_user_corrected_is_not_written_over(repo):
    fail_after(repo, edit=agent("mark edit; echo nearly > tracked.txt"), test=TEST)
    repo.write("tracked.txt", "right\n")
    repo.resume().exits(0)
    assert (repo.marks, (repo.dir / "tracked.txt").read_text()) == (["test"], "right\n")


def test_a_check_that_fails_and_then_passes_repeats_no_edit_after_it(repo):
    fail_after(repo, test=TEST, bump={"run": "mark bump; echo 1 >> tracked.txt"})
    repo.write("new.txt", "broken")
    assert repo.resume().exits(1).error["node"] == "test"
    repo.write("new.txt", "mended")
    repo.resume().exits(0)
    assert repo.marks == ["test", "test"]


def test_what_reads_a_checks_new_output_runs_again(repo):
    review = agent("mark review {{ nodes.size.output }}", permissions="read-only")
    fail_after(repo, size={"run": "wc -l < tracked.txt"}, review=review, other=agent("mark other"))
    user(repo, "echo more >> tracked.txt")
    assert "as `nodes.size.output` has changed" in repo.resume().exits(0).err
    assert repo.marks == ["review 2"]


def test_an_agent_that_a_condition_depends_on_is_a_check(repo):
    review = agent("mark review; grep -c broken tracked.txt || true", permissions="read-only")
    verdict = {"value": "{{ nodes.review.output.startswith('0') }}"}
    fail_after(repo, review=review, verdict=verdict, veto={"when": "not nodes.verdict.output", "fail": "No."})
    repo.write("tracked.txt", "broken")
    assert (repo.resume().exits(1).error["node"], repo.marks) == ("veto", ["review"])


def test_a_loop_checks_its_last_round_again_and_goes_on_if_that_now_fails(repo):
    edit = agent("mark edit{{ iteration.number }}; rm -f bad.txt; echo {{ iteration.number }} >> tracked.txt")
    test = {"run": "mark test; grep -q 2 tracked.txt; test ! -e bad.txt", "on_error": "continue"}
    fail_after(repo, loop={"repeat": {"max": 3, "until": "nodes.test.success"}, "nodes": {"edit": edit, "test": test}})
    repo.write("bad.txt", "")
    repo.resume().exits(0)
    assert repo.marks == ["test", "edit3", "test"]


def test_a_change_inside_a_submodule_counts(repo):
    user(
        repo, "git clone -q . ../lib; git -c protocol.file.allow=always submodule add -q ../lib lib; git commit -qm lib"
    )
    user(repo, "echo dirty >> lib/tracked.txt")
    fail_after(repo, test=TEST)
    user(repo, "echo broken >> lib/tracked.txt")
    assert repo.resume().exits(1).error["node"] == "test"


@pytest.mark.parametrize("redirect", ["> out$n.log 2>&1", "2>&1 | tee out$n.log", "--events out$n.log"])
def test_sandruns_own_output_and_the_workflow_file_are_no_change(repo, redirect):
    repo.write("job.yaml", {"providers": SHELL_AGENT, "nodes": {"test": TEST, "edit": EDIT, "gate": {"run": "exit 1"}}})
    repo.shell(f"for n in 1 2; do sandrun run job.yaml --resume {redirect}; sed -i 's/exit 1/exit 0/' job.yaml; done")
    assert (repo.marks, repo.sandrun("show", "last", "--json").json["status"]) == (["test", "edit"], "succeeded")


def test_a_file_with_a_secret_in_it_leaves_no_hash_to_test_a_guess_against(repo):
    repo.env["DB_PASSWORD"] = "hunter2-7Kq"
    fail_after(repo, write={"run": "mark write; echo $DB_PASSWORD > .env"})
    assert hashlib.sha1(b"blob 12\0hunter2-7Kq\n").hexdigest() not in repo.everything_recorded()
    assert "was changed" not in repo.resume(env={"DB_PASSWORD": "rotated-9Zx"}).exits(0).err
    assert repo.marks == []


def test_a_deleted_report_is_made_again_without_paying_the_agent_after_it(repo):
    fail_after(repo, lint={"run": "mark lint; echo ok > report"}, edit=EDIT)
    user(repo, "git clean -qf")
    repo.resume().exits(0)
    assert repo.marks == ["lint"]


def test_a_node_whose_expected_files_are_gone_runs_again(project):
    build = {
        "nodes": {"make": {"run": "mark make; mkdir -p dist; touch dist/a.whl"}},
        "expect": {"files": "dist/*.whl"},
    }
    fail_after(project, build=build)
    user(project, "rm -r dist")
    project.resume().exits(0)
    assert project.marks == ["make"]


class TestCommits:
    @pytest.mark.parametrize(
        ("script", "again"),
        [
            ("git commit -q --amend -m reworded", []),
            (
                "git switch -qc new HEAD~; sed -i 1ix tracked.txt; git commit -qam x; git rebase -q new main",
                [],
            ),
            ("git reset -q HEAD~", ["commit"]),
            ("git reset -q --hard HEAD~", ["edit", "commit"]),
        ],
    )
    def test_are_found_by_their_content(self, repo, script, again):
        fail_after(repo, edit=EDIT, commit=COMMIT)
        user(repo, script)
        repo.resume().exits(0)
        assert (repo.marks, repo.git("show", "HEAD:tracked.txt").count("fix"), status(repo)) == (again, 1, "")

    def test_one_that_the_run_itself_dropped_is_not_lost(self, repo):
        fail_after(repo, edit=EDIT, commit=COMMIT, drop={"run": "mark drop; git reset -q --hard HEAD~"})
        user(repo, "git commit -q --allow-empty -m mine")
        repo.resume().exits(0)
        assert repo.marks == []


class TestRefusals:
    @pytest.mark.parametrize(
        ("nodes", "node", "accepted", "from_there"),
        [
            ({"clean": {"run": "mark clean"}, "edit": EDIT}, "clean", [], ["clean", "edit"]),
            ({"edit": EDIT, "commit": COMMIT}, "commit", [], ["commit"]),
            ({"test": TEST, "push": {"run": "mark push; git push -q . HEAD:out"}}, "test", ["test"], ["test", "push"]),
        ],
    )
    @pytest.mark.parametrize("accepts", [True, False])
    def test_name_the_files_and_both_ways_on(self, repo, nodes, node, accepted, from_there, accepts):
        fail_after(repo, **nodes)
        repo.write("mine.txt", "")
        err = repo.resume().exits(2).err
        assert all(text in err for text in ("mine.txt", f"--from {node}", "--accept-changes")) and not repo.marks
        repo.resume(*(["--accept-changes"] if accepts else ["--from", node])).exits(0)
        assert repo.marks == (accepted if accepts else from_there)

    def test_a_push_that_says_it_is_idempotent_is_a_check(self, repo):
        fail_after(repo, test=TEST, push={"run": "mark push; git push -q . HEAD:out", "idempotent": True})
        repo.write("mine.txt", "")
        repo.resume().exits(0)
        assert repo.marks == ["test", "push"]

    def test_an_act_after_lost_work_is_not_repeated_unasked(self, repo):
        fail_after(repo, edit=EDIT, push={"run": "mark push; git push -q . HEAD:out"})
        user(repo, "git stash -q")
        assert "push has acted already" in repo.resume().exits(2).err


class TestBranches:
    BRANCH = {"run": "mark branch; git switch -qc fix"}  # noqa: RUF012

    def test_a_resume_on_another_branch_than_a_node_chose_is_refused(self, repo):
        fail_after(repo, branch=self.BRANCH, edit=EDIT)
        repo.git("switch", "-q", "main")
        assert "switch fix`" in repo.resume("--accept-changes").exits(2).err
        repo.git("switch", "-q", "fix")
        repo.resume().exits(0)
        assert repo.marks == []

    def test_so_it_is_after_a_kill(self, repo):
        repo.write("flow.yaml", {"nodes": {"branch": self.BRANCH, "die": {"run": "kill -KILL $RUNNER"}}})
        repo.shell("RUNNER=$$ exec sandrun run flow.yaml")
        repo.git("switch", "-q", "main")
        assert "switch fix`" in repo.resume().exits(2).err

    def test_a_branch_that_is_gone_is_made_again(self, repo):
        fail_after(repo, branch=self.BRANCH, edit=EDIT, commit=COMMIT)
        user(repo, "git switch -q main; git branch -qD fix")
        repo.resume().exits(0)
        assert (repo.marks, repo.git("show", "main:tracked.txt")) == (["branch", "edit", "commit"], "original\n")

    def test_the_starting_branch_holds_unless_the_change_is_accepted(self, repo):
        fail_after(repo, edit=EDIT)
        repo.git("switch", "-qc", "other")
        assert "works on the branch main" in repo.resume().exits(2).err
        repo.resume("--accept-changes").exits(0)

    def test_a_switch_in_the_middle_of_a_run_stops_the_next_command(self, repo):
        meanwhile = agent("git switch -qc other", permissions="read-only")
        ran = repo.run({"providers": SHELL_AGENT, "nodes": {"meanwhile": meanwhile, "commit": COMMIT}}).exits(1)
        assert (ran.error["type"], repo.marks) == ("GitError", [])

    def test_set_up_that_always_runs_may_switch_back_after_finally(self, repo):
        nodes = {"enter": {"run": "git switch -qC fix", "always_run": True}, "gate": {"run": "switch go"}}
        repo.run({"nodes": nodes, "finally": {"leave": {"run": "git switch -q main"}}}).exits(1)
        repo.flip("go")
        repo.resume().exits(0)


class TestWorktrees:
    def test_a_change_in_a_kept_worktree_is_checked(self, repo):
        nodes = {"edit": EDIT, "test": TEST, "gate": {"run": "switch go"}}
        workflow = {"providers": SHELL_AGENT, "nodes": {"work": {"worktree": {"merge": True}, "nodes": nodes}}}
        folder = repo.run(workflow).exits(1).error["worktree"]
        repo.flip("go")
        user(repo, f"echo broken >> {folder}/tracked.txt")
        assert repo.resume(cwd=folder).exits(1).error["node"] == "test"
        assert (repo.dir / "tracked.txt").read_text() == "original\n"

    def test_a_commit_on_a_finished_worktrees_branch_is_checked_after_a_new_set_up(self, repo):
        nodes = {"install": {"run": "mark install"}, "edit": EDIT, "test": TEST}
        fail_after(repo, work={"worktree": {"branch": "fix"}, "nodes": nodes})
        user(repo, "git switch -q fix; echo broken >> tracked.txt; git commit -qam mine; git switch -q main")
        assert (repo.resume().exits(1).error["node"], repo.marks) == ("test", ["install", "test"])

    def test_merged_work_is_checked_again_only_if_its_own_files_change(self, repo):
        nodes = {"work": {"worktree": {"merge": True}, "nodes": {"edit": EDIT, "test": TEST}}, "gate": {"run": "false"}}
        repo.run({"providers": SHELL_AGENT, "nodes": nodes}).exits(1)
        user(repo, "touch other.txt; git add .; git commit -qm other")
        assert (repo.resume().exits(1).error["node"], repo.take_marks()) == ("gate", ["edit", "test"])
        user(repo, "echo broken >> tracked.txt")
        assert "cannot see the uncommitted change to: tracked.txt" in repo.resume().exits(2).err
        repo.commit()
        assert (repo.resume().exits(1).error["node"], repo.marks) == ("test", ["test"])

    def test_an_edited_branch_key_gets_its_branch(self, repo):
        fail_after(repo, group={"nodes": {"work": {"worktree": {"branch": "one"}, "run": "touch new"}}})
        repo.edit("one\n", "two\n")
        repo.resume().exits(0)
        repo.git("show", "two:new")


class TestItemsTakeTurns:
    SLOW_EDIT = 'old=$(cat tracked.txt); sleep 0.2; printf "%s\\n" "$old" {{ item }} > tracked.txt'

    def test_when_their_agents_may_edit_one_tree(self, repo):
        each = {"for_each": list("abc"), "nodes": {"edit": agent(self.SLOW_EDIT)}}
        assert "take turns" in repo.run({"providers": SHELL_AGENT, "nodes": {"each": each}}).exits(0).err
        assert (repo.dir / "tracked.txt").read_text().split() == ["original", *"abc"]

    @pytest.mark.parametrize("keys", [{"max_parallel": 2}, {"permissions": "read-only"}, {"cwd": "../{{ item }}"}])
    def test_but_not_otherwise(self, repo, keys):
        user(repo, "git init -q ../a; git init -q ../b")
        meet = agent("touch $SIDE/{{ item }}; await a; await b", for_each=["a", "b"], **keys)
        assert "take turns" not in repo.run({"providers": SHELL_AGENT, "nodes": {"each": meet}}).exits(0).err

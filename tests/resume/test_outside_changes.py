"""What a resume does after the tree was changed from outside."""

import re
import shlex

import pytest

from tests.support.project import wait_for
from tests.support.repository import status
from tests.support.shell_agent import agent, fail_after, user, workflow

EDIT = agent("mark edit; echo fix >> tracked.txt")
GOOD = "mark test; ! grep -r --include='*.txt' broken ."
TEST = {"check": GOOD}
COMMIT = {"run": "mark commit; git add --all; git commit -qm fix"}
UPSTREAM_COMMIT = "git stash -q; sed -i 1iheader tracked.txt; git commit -qam upstream"


def suggested(ran):
    """The commands that a refusal suggests, less the program's name."""
    return [shlex.split(each) for each in re.findall(r"sandrun (resume [^`\n]*)", ran.exits(2).err)]


@pytest.mark.parametrize(
    ("script", "again"),
    [
        ("true", []),
        ("git commit -qam mine", []),
        ("mkdir __pycache__ .pytest_cache; touch __pycache__/a.pyc .pytest_cache/v .tracked.txt.swp", []),
        ("echo mine >> tracked.txt", ["test"]),
        ("touch new.txt", ["test"]),
        ("echo mine >> tracked.txt; git commit -qam mine", ["test"]),
        ("git mv tracked.txt renamed.txt", ["test"]),
        ("mv tracked.txt renamed.txt; echo mine >> renamed.txt", ["test"]),
        ("git checkout .; echo fix > moved.txt", ["test"]),
        (f"{UPSTREAM_COMMIT}; git stash pop -q", ["test"]),
        (UPSTREAM_COMMIT, ["edit", "test"]),
        ("git checkout .; sed -i 1imine tracked.txt", ["edit", "test"]),
        ("git checkout .; echo other > tracked.txt; git commit -qam upstream", ["edit", "test"]),
        ("rm tracked.txt", ["edit", "test"]),
    ],
)
def test_checks_see_the_present_files_and_only_lost_edits_are_paid_for_again(repo, script, again):
    fail_after(repo, plan=agent("mark plan", permissions="read-only"), edit=EDIT, test=TEST)
    user(repo, script)
    ran = repo.resume().exits(0)
    assert (repo.marks, repo.shell("cat *.txt").out.count("fix")) == (again, 1)
    assert ("was changed since the last attempt" in ran.err) == bool(again)
    assert ("[edit] runs again on shell, as its edits are gone" in ran.err) == ("edit" in again)


@pytest.mark.parametrize(
    ("edit", "script", "is_redone"),
    [
        ("echo nearly > tracked.txt", "echo right > tracked.txt", False),
        ("echo 'y=f( 1 )' >> tracked.txt", "sed -i 's/y=f( 1 )/y = f(1)/' tracked.txt", False),
        ("echo fix >> tracked.txt; touch debug.log", "rm debug.log", False),
        ("echo fix >> tracked.txt; echo more >> other.txt", "git checkout other.txt", False),
        ("echo fix >> tracked.txt; echo new > new.txt", "git reset --hard", True),
        ("echo fix >> tracked.txt; echo new > new.txt", "git add new.txt; git commit -qm new; git checkout .", False),
        ("echo new > new.txt", "git reset --hard; touch mine", False),
        ("echo new > new.txt", "git clean -f", True),
        ("rm other.txt", "git checkout .", True),
        ("seq 10 12 >> tracked.txt", "git checkout .; seq 10 12 >> other.txt", False),
        ("seq 10 12 >> tracked.txt", "git checkout .; seq 20 22 >> other.txt", True),
        ("echo fix >> tracked.txt", "git checkout .; echo prefix >> other.txt", True),
    ],
)
def test_work_is_lost_only_if_all_of_it_is(repo, edit, script, is_redone):
    repo.write("other.txt", "other\n")
    repo.commit()
    fail_after(repo, edit=agent(f"mark edit; {edit}"))
    user(repo, script)
    repo.resume().exits(0)
    assert repo.marks == ["edit"] * is_redone


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["run", "check"])
@pytest.mark.parametrize(("script", "is_redone"), [("git stash -q", True), ("echo mine >> tracked.txt", False)])
def test_so_is_work_that_is_taken_away_while_a_later_node_runs_and_fails(repo, kind, script, is_redone):
    later = {kind: "touch $SIDE/begun; await done; switch go"}
    running = repo.start_run(workflow({"edit": EDIT, "later": later}))
    wait_for((repo.side / "begun").exists)
    user(repo, f"{script}; touch $SIDE/done")
    repo.finish(running).exits(1)
    repo.flip("go")
    repo.resume().exits(0)
    assert (repo.marks.count("edit"), (repo.dir / "tracked.txt").read_text().count("fix")) == (1 + is_redone, 1)


class TestConsecutiveEdits:
    def test_are_judged_together(self, repo):
        fail_after(repo, edit=EDIT, polish=agent("mark polish; touch debug.log"))
        user(repo, "rm debug.log")
        repo.resume().exits(0)
        assert repo.marks == []

    def test_end_at_a_commit(self, repo):
        fail_after(repo, edit=EDIT, commit=COMMIT, polish=agent("mark polish; echo more >> tracked.txt"))
        user(repo, "git reset --hard")
        repo.resume().exits(0)
        assert repo.marks == ["polish"]

    def test_are_those_of_one_item(self, repo):
        fail_after(repo, each=agent("mark {{ item }}; echo {{ item }} > {{ item }}.txt", for_each=list("abc")))
        user(repo, "rm b.txt")
        repo.resume().exits(0)
        assert repo.marks == ["b"]

    def test_of_a_command_keep_no_agents_work_alive(self, repo):
        repo.write("lock", "old\n")
        repo.commit()
        fail_after(repo, install={"run": "mark install; echo new > lock"}, edit=EDIT)
        user(repo, "git checkout tracked.txt")
        repo.resume().exits(0)
        assert repo.marks == ["edit"]

    def test_include_those_of_an_attempt_that_failed(self, repo):
        edit = agent("mark edit; grep -q fix tracked.txt || echo fix >> tracked.txt; switch up")
        repo.run(workflow({"edit": edit, "gate": {"run": "switch go"}})).exits(1)
        repo.flip("up")
        repo.resume().exits(1)
        user(repo, "git stash; touch $SIDE/go")
        repo.resume().exits(0)
        assert "fix" in (repo.dir / "tracked.txt").read_text()


def test_a_change_inside_a_submodule_counts(repo):
    user(
        repo, "git clone -q . ../lib; git -c protocol.file.allow=always submodule add -q ../lib lib; git commit -qm lib"
    )
    user(repo, "echo dirty >> lib/tracked.txt")
    fail_after(repo, test=TEST)
    user(repo, "echo broken >> lib/tracked.txt")
    assert repo.resume().exits(1).error["node"] == "test.check"


@pytest.mark.slow
@pytest.mark.parametrize("redirect", ["> out$n.log 2>&1", "2>&1 | tee out$n.log", "--events out$n.log"])
def test_sandruns_own_output_and_the_workflow_file_are_no_change(repo, redirect):
    repo.write("job.yaml", workflow({"edit": EDIT, "test": {"run": GOOD}, "gate": {"run": "exit 1"}}))
    repo.shell(f"for n in 1 2; do sandrun run job.yaml --resume {redirect}; sed -i 's/exit 1/exit 0/' job.yaml; done")
    assert (repo.marks, repo.sandrun("show", "last", "--json").json["status"]) == (["edit", "test"], "succeeded")


def test_a_node_whose_expected_files_are_gone_runs_again(project):
    build = {
        "nodes": {"make": {"run": "mark make; mkdir -p dist; touch dist/a.whl"}},
        "expect": {"files": "dist/*.whl"},
    }
    fail_after(project, build=build)
    user(project, "rm -r dist")
    project.resume().exits(0)
    assert project.marks == ["make"]


class TestPlainCommands:
    DEPLOY = {"run": "mark deploy; echo done > deploy.log"}  # noqa: RUF012

    @pytest.mark.parametrize("script", ["touch mine.txt", "rm deploy.log"])
    @pytest.mark.parametrize(("choice", "again"), [(0, ["deploy"]), (1, [])], ids=["from", "accept"])
    def test_are_not_guessed_at(self, repo, script, choice, again):
        fail_after(repo, edit=EDIT, deploy=self.DEPLOY)
        user(repo, script)
        ran = repo.resume()
        assert all(text in ran.err for text in (script.split()[1], "`check`", "`idempotent: true`")) and not repo.marks
        repo.sandrun(*suggested(ran)[choice]).exits(0)
        assert repo.marks == again

    def test_each_suggested_command_is_accepted_whatever_else_is_in_doubt(self, repo):
        post = {"run": "mark post", "idempotent": False}
        fail_after(
            repo,
            deploy=self.DEPLOY,
            aside={"run": "mark aside", "needs": []},
            post={**post, "needs": ["deploy", "aside"]},
        )
        user(repo, "touch mine.txt")
        again, _ = suggested(repo.resume())
        assert again[2:] == ["--from", "deploy", "--accept-changes", "--force"]
        repo.sandrun(*again).exits(0)

    @pytest.mark.parametrize(("idempotent", "again"), [(True, ["deploy"]), (False, [])])
    def test_go_by_idempotent(self, repo, idempotent, again):
        fail_after(repo, deploy=self.DEPLOY)
        user(repo, "touch mine.txt")
        repo.edit("deploy.log\n", f"deploy.log\n    idempotent: {idempotent}\n")
        repo.resume().exits(0)
        assert repo.marks == again

    def test_one_that_runs_again_reaches_only_those_that_read_its_new_output(self, repo):
        size = {"run": "wc -l < tracked.txt; echo count >> tracked.txt", "idempotent": True}
        review = agent("mark review {{ nodes.size.output }}", permissions="read-only")
        fail_after(repo, size=size, review=review, other=agent("mark other", permissions="read-only"))
        user(repo, "echo more >> tracked.txt")
        assert "as `nodes.size.output` has changed" in repo.resume().exits(0).err
        assert repo.marks == ["review 3"]

    def test_are_reused_before_an_editing_agent(self, repo):
        fail_after(repo, deploy=self.DEPLOY, edit=EDIT)
        user(repo, "rm deploy.log; touch mine.txt")
        repo.resume().exits(0)
        assert repo.marks == []

    @pytest.mark.parametrize(
        "later",
        [{**EDIT, "when": "false"}, {"value": 1, "on_error": {"then": "recover", "branch": {"edit": EDIT}}}],
    )
    def test_but_not_before_one_that_does_not_run(self, repo, later):
        fail_after(repo, deploy=self.DEPLOY, later=later)
        user(repo, "touch mine.txt")
        repo.resume().exits(2)

    def test_so_is_an_agent_that_a_condition_reads(self, repo):
        review = agent("mark review; grep -c broken tracked.txt || true", permissions="read-only")
        verdict = {"value": "{{ nodes.review.output.startswith('0') }}"}
        fail_after(repo, review=review, verdict=verdict, veto={"when": "not nodes.verdict.output", "fail": "No."})
        repo.write("tracked.txt", "broken")
        again, _ = suggested(repo.resume())
        assert (repo.sandrun(*again, "--json").exits(1).error["node"], repo.marks) == ("veto", ["review"])

    def test_a_push_after_lost_work_is_not_repeated_unasked(self, repo):
        fail_after(repo, edit=EDIT, push={"run": "mark push; git push -q . HEAD:out"})
        user(repo, "git stash -q")
        assert "push has acted already" in repo.resume().exits(2).err


class TestAfterAKill:
    DIE = "switch go || { touch made; kill -KILL $RUNNER; sleep 100; }"

    @pytest.mark.parametrize(("last", "code"), [({"run": DIE}, 2), (agent(DIE, needs=["test"]), 0)])
    def test_changes_count_as_outside_ones_unless_an_editing_agent_was_at_work(self, repo, last, code):
        repo.write("flow.yaml", workflow({"test": {"run": GOOD}, "last": last}))
        repo.shell("RUNNER=$$ exec sandrun run flow.yaml")
        repo.flip("go")
        repo.resume().exits(code)

    def test_lost_work_is_still_found(self, repo):
        repo.write("flow.yaml", workflow({"edit": EDIT, "last": agent(self.DIE)}))
        repo.shell("RUNNER=$$ exec sandrun run flow.yaml")
        user(repo, "git checkout .; touch $SIDE/go")
        repo.resume().exits(0)
        assert repo.marks == ["edit", "edit"]


class TestCommits:
    @pytest.mark.parametrize(
        ("script", "again"),
        [
            ("git commit -q --amend -m reworded", []),
            ("git switch -qc new HEAD~; sed -i 1ix tracked.txt; git commit -qam x; git rebase -q new main", []),
            ("git reset -q HEAD~", ["commit"]),
            ("git reset -q --hard HEAD~", ["edit", "commit"]),
            (
                "git reset -q --hard HEAD~; git reflog expire --expire=now --all; git gc -q --prune=now",
                ["edit", "commit"],
            ),
        ],
    )
    def test_are_found_by_their_content(self, repo, script, again):
        fail_after(repo, edit=EDIT, commit=COMMIT)
        user(repo, script)
        repo.resume("--accept-changes").exits(0)
        assert (repo.marks, repo.git("show", "HEAD:tracked.txt").count("fix"), status(repo)) == (again, 1, "")

    def test_one_that_the_run_itself_dropped_is_not_lost(self, repo):
        fail_after(repo, edit=EDIT, commit=COMMIT, drop={"run": "mark drop; git reset -q --hard HEAD~"})
        user(repo, "git commit -q --allow-empty -m mine")
        repo.resume().exits(0)
        assert repo.marks == []


class TestBranches:
    BRANCH = {"run": "mark branch; git switch -qc fix"}  # noqa: RUF012

    def test_a_resume_on_another_branch_than_a_node_chose_is_refused(self, repo):
        fail_after(repo, branch=self.BRANCH, edit=EDIT)
        repo.git("switch", "-q", "main")
        assert "switch fix`" in repo.resume("--accept-changes").exits(2).err
        repo.git("switch", "-q", "fix")
        repo.resume().exits(0)
        assert repo.marks == []

    def test_and_the_command_that_it_suggests_is_accepted(self, repo):
        fail_after(repo, branch={"run": "git switch -qC fix"}, post={"run": "mark post", "idempotent": False})
        repo.git("switch", "-qc", "third")
        (command,) = suggested(repo.resume())
        repo.sandrun(*command).exits(0)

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

    def test_the_branch_holds_once_a_node_has_changed_the_checkout(self, repo):
        fail_after(repo, edit=EDIT)
        repo.git("switch", "-qc", "other")
        assert "works on the branch main" in repo.resume().exits(2).err
        repo.resume("--accept-changes").exits(0)

    def test_and_not_before(self, repo):
        fail_after(repo, look={"run": "mark look"}, work={**EDIT, "worktree": {"merge": True}})
        user(repo, "git switch -qc other; touch mine.txt")
        repo.resume().exits(0)
        assert repo.marks == []

    def test_a_switch_in_the_middle_of_a_run_stops_the_next_command(self, repo):
        meanwhile = agent("git switch -qc other", permissions="read-only")
        ran = repo.run(workflow({"edit": EDIT, "meanwhile": meanwhile, "commit": COMMIT})).exits(1)
        assert (ran.error["type"], repo.marks) == ("GitError", ["edit"])

    def test_set_up_that_always_runs_may_switch_back_after_finally(self, repo):
        nodes = {"enter": {"run": "git switch -qC fix", "always_run": True}, "gate": {"run": "switch go"}}
        repo.run({"nodes": nodes, "finally": {"leave": {"run": "git switch -q main"}}}).exits(1)
        repo.flip("go")
        repo.resume().exits(0)


@pytest.mark.parametrize(("test", "failed"), [(TEST, "test.check"), ({"run": GOOD}, "test")])
def test_a_change_in_a_kept_worktree_is_checked(repo, test, failed):
    nodes = {"edit": EDIT, "test": test, "gate": {"run": "switch go"}}
    folder = repo.run(workflow({"work": {"worktree": {"merge": True}, "nodes": nodes}})).exits(1).error["worktree"]
    repo.flip("go")
    user(repo, f"echo broken >> {folder}/tracked.txt")
    assert repo.resume(cwd=folder).exits(1).error["node"] == failed
    assert (repo.dir / "tracked.txt").read_text() == "original\n"


class TestItemsTakeTurns:
    SLOW_EDIT = 'old=$(cat tracked.txt); sleep 0.2; printf "%s\\n" "$old" {{ item }} > tracked.txt'

    @pytest.mark.slow
    def test_when_their_agents_may_edit_one_tree(self, repo):
        each = {"for_each": list("abc"), "nodes": {"edit": agent(self.SLOW_EDIT)}}
        assert "take turns" in repo.run(workflow({"each": each})).exits(0).err
        assert (repo.dir / "tracked.txt").read_text().split() == ["original", *"abc"]

    @pytest.mark.parametrize("keys", [{"max_parallel": 2}, {"permissions": "read-only"}, {"cwd": "../{{ item }}"}])
    def test_but_not_otherwise(self, repo, keys):
        user(repo, "git init -q ../a; git init -q ../b")
        meet = agent("touch $SIDE/{{ item }}; await a; await b", for_each=["a", "b"], **keys)
        assert "take turns" not in repo.run(workflow({"each": meet})).exits(0).err


def test_a_refusal_names_several_nodes_in_the_plural(repo):
    repo.run({"nodes": {"a": {"run": "true"}, "b": {"run": "true"}, "c": {"run": "false"}}}).exits(1)
    repo.write("tracked.txt", "changed\n")
    assert "a, b have not seen these files" in repo.resume().exits(2).err

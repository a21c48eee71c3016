"""What is done stays done: who does the work does not count, and finished work is final."""

import pytest

from tests.support.agents import calls, fake_claude
from tests.support.shell_agent import agent, fail_after, user, workflow

WRITE = agent("mark {{ item }}; echo {{ item }} > {{ item }}.txt; [ {{ item }} != c ] || switch up")
LIST = {"run": "cat $SIDE/list", "always_run": True}


def actions(ran):
    return {each["node"]: each["action"] for each in ran.exits(0).json["executions"]}


@pytest.mark.parametrize(
    "change",
    [
        {"model": "sonnet"},
        {"agent": "codex"},
        {"effort": "low", "args": ["--verbose"]},
        {"permissions": "read-only", "allow": ["ls"], "on_denied": "warn", "idle_timeout": "1m"},
    ],
)
def test_who_does_the_work_and_how_does_not_count(project, change):
    fake_claude(project, "answer('Done.')")
    ask = {"agent": "claude", "prompt": "Go.", "model": "opus"}
    fail_after(project, group={"nodes": {"ask": ask}, "finally": {"tidy": {"run": "mark tidy"}}})
    nodes = {"group": {"nodes": {"ask": ask | change}, "finally": {"tidy": {"run": "mark tidy"}}}}
    assert project.run(workflow({**nodes, "gate": {"run": "switch go"}}), "--resume").exits(0).nodes["ask"]["reused"]
    assert len(calls(project)) == 1


def test_but_echo_only_stands_in_for_an_agent(project):
    fake_claude(project, "answer('Done.')")
    project.run({"nodes": {"ask": {"agent": "claude", "prompt": "Go."}, "gate": {"run": "false"}}}, "--agent", "echo")
    project.resume("--agent", "claude").exits(1)
    assert len(calls(project)) == 1


@pytest.mark.parametrize(
    "item",
    [
        WRITE,
        {**WRITE, "worktree": {"merge": True}},
        {
            "nodes": {
                "look": agent("[ {{ item }} != c ] || switch up"),
                "post": {"run": ["mark", "{{ item }}"], "idempotent": False},
            }
        },
    ],
    ids=["changed-files", "worktree", "acted"],
)
def test_an_edit_to_the_workflow_applies_to_what_is_unfinished_and_a_note_says_so(repo, item):
    repo.run(workflow({"each": {**item, "for_each": list("abc"), "max_parallel": 1}})).exits(1)
    repo.take_marks()
    repo.flip("up")
    repo.edit("!= c", "!=  c")
    ran = repo.resume().exits(0)
    assert repo.marks == ["c"] and ran.err.count("work that is finished stays as it is") == 1


def test_an_item_that_only_answered_is_asked_the_new_question(repo):
    fail_after(repo, each=agent("mark {{ item }}", for_each=["a"], permissions="read-only"))
    repo.edit("mark {{", "mark new {{")
    repo.resume().exits(0)
    assert repo.marks == ["new a"]


def test_finished_rounds_keep_their_prompt(repo):
    edit = agent("mark old; echo x >> tracked.txt; [ {{ iteration.number }} != 3 ] || switch up")
    repo.run(workflow({"loop": {**edit, "repeat": {"max": 3, "until": "iteration.number == 3"}}})).exits(1)
    repo.flip("up")
    repo.edit("mark old", "mark new")
    repo.resume().exits(0)
    assert repo.marks == ["old", "old", "old", "new"]


def test_but_a_round_that_only_judged_sees_work_that_is_done_anew(repo):
    review = agent("mark review", permissions="read-only", repeat={"max": 2, "until": "true"})
    fail_after(repo, edit=agent("mark old; echo x >> tracked.txt"), review=review)
    repo.edit("mark old", "mark new")
    repo.resume().exits(0)
    assert repo.marks == ["new", "review"]


@pytest.mark.parametrize("script", ["git revert --no-edit HEAD", "git reset --hard HEAD~"])
@pytest.mark.parametrize(
    "node",
    [
        agent("mark edit; touch new", worktree={"merge": True}),
        agent("mark edit; touch new; git add .; git commit -qm new", repeat={"max": 1, "until": "true"}),
    ],
    ids=["worktree", "round"],
)
def test_what_becomes_of_committed_work_is_the_users_business(repo, node, script):
    fail_after(repo, edit=node)
    user(repo, script)
    repo.resume().exits(0)
    assert (repo.marks, (repo.dir / "new").exists()) == ([], False)


@pytest.mark.slow
def test_a_changed_branch_is_a_new_worktree(repo):
    work = agent("touch new", worktree={"branch": "one"}, repeat={"max": 1, "until": "true"})
    fail_after(repo, group={"nodes": {"work": work}})
    repo.edit("branch: one", "branch: two")
    repo.resume().exits(0)
    repo.git("show", "two:new")


@pytest.mark.parametrize("between", [{}, {"install": {"run": "mark install"}}])
def test_a_new_list_disturbs_no_item_that_is_still_in_it(project, between):
    review = agent("mark {{ item }}", for_each="nodes.list.output.split()", permissions="read-only")
    (project.side / "list").write_text("a b")
    fail_after(project, list=LIST, **between, review=review)
    (project.side / "list").write_text("c b")
    project.resume().exits(0)
    assert project.marks == ["c"]


class TestFrom:
    def start(self, repo):
        nodes = {"edit": WRITE, "test": {"run": ["mark", "test-{{ item }}"]}}
        repo.flip("up")
        fail_after(repo, task={"for_each": ["a", "b"], "nodes": nodes}, last={"run": "mark last"})

    @pytest.mark.parametrize(
        ("start", "again"),
        [
            ("task[1]", ["b", "test-b", "last"]),
            ("task[1: b]", ["b", "test-b", "last"]),
            ("test[0]", ["test-a", "last"]),
            ("test", ["test-a", "test-b", "last"]),
        ],
    )
    def test_names_one_item_or_all(self, repo, start, again):
        self.start(repo)
        repo.resume("--from", start).exits(0)
        assert repo.marks == again

    def test_names_the_items_that_there_are(self, repo):
        self.start(repo)
        assert "the run has no `task[2]`" in repo.resume("--from", "task[2]").exits(2).err

    def test_reaches_the_later_rounds_of_a_loop(self, repo):
        edit = agent("mark edit{{ iteration.number }}; echo x >> tracked.txt")
        repeat = {"max": 2, "until": "iteration.number == 2"}
        fail_after(repo, loop={"repeat": repeat, "nodes": {"edit": edit, "test": {"run": "mark test"}}})
        repo.resume("--from", "test").exits(0)
        assert repo.marks == ["test", "edit2", "test"]


def test_in_a_new_worktree_only_the_commands_that_say_so_run_again(repo):
    nodes = {
        "install": {"run": "mark install", "idempotent": True},
        "seed": {"run": "mark seed"},
        "edit": agent("mark edit; touch new"),
        "last": agent("mark last"),
    }
    fail_after(repo, work={"worktree": {"branch": "fix"}, "nodes": nodes})
    ran = repo.resume("--from", "last").exits(0)
    assert repo.marks == ["install", "last"] and "these commands do not run again: seed" in ran.err


class TestDryRun:
    def start(self, repo):
        nodes = {
            "plan": agent("mark plan", permissions="read-only"),
            "edit": agent("mark edit; echo fix >> tracked.txt", check="mark check"),
            "list": {"run": "mark list", "always_run": True},
            "gate": {"run": "switch go"},
            "ship": {"run": "mark ship"},
        }
        repo.run(workflow(nodes)).exits(1)
        repo.take_marks()

    def test_lists_what_is_reused_and_what_runs_and_records_nothing(self, repo):
        self.start(repo)
        repo.write("mine.txt", "")
        events = repo.events()
        assert actions(repo.resume("--dry-run")) == {
            "plan": "reuse",
            "edit": "reuse",
            "edit.check": "check again",
            "list": "run again",
            "gate": "run again",
            "ship": "run",
        }
        assert (repo.events(), repo.marks) == (events, [])

    def test_gives_each_reason(self, repo):
        self.start(repo)
        repo.edit("mark plan", "mark  plan")
        plan, edit, *_ = repo.sandrun("resume", "last", "--dry-run").exits(0).out.splitlines()
        assert plan.endswith("its definition has changed") and edit.endswith("something before it runs again")

    def test_shows_a_refusal(self, repo):
        fail_after(repo, deploy={"run": "true"})
        repo.write("mine.txt", "")
        assert repo.sandrun("resume", "last", "--dry-run").exits(2).out.split()[:2] == ["refuse", "deploy"]

"""What an agent does to a repository by accident is caught, and the user's own doings are not taken for that."""

import pytest

from tests.support.agents import SIGNAL, calls, fake_claude
from tests.support.cut_steps import kill_everything
from tests.support.project import wait_for
from tests.support.repository import (
    agent_node,
    commit_files,
    files_on,
    in_worktree,
    needs,
    only_node,
    shell_agent,
    status,
    text_on,
)

pytestmark = pytest.mark.slow

MERGE = {"merge": True}
LONG_AGO = {"GIT_COMMITTER_DATE": "2020-01-01T00:00:00Z"}
PRUNE = "git reflog expire --expire=now --all; git gc -q --prune=now"


def run_while(repo, agents_script, users_script, **keys):
    """The user runs their script in the checkout during the agent's call."""
    shell_agent(repo, f"mark begun; await go; {agents_script}")
    running = repo.start_run(only_node(**keys))
    wait_for(lambda: repo.marks)
    repo.shell(users_script).exits(0)
    repo.flip("go")
    return repo.finish(running)


MINE = {"src/a.txt": "old\nmine\n", "src/new [1].txt": "mine\n"}


class TestUncommittedWork:
    @pytest.fixture(autouse=True)
    def _with_work(self, repo):
        commit_files(repo, {"src/a.txt": "old\n"})
        for name, text in MINE.items():
            repo.write(name, text)

    def bring_back(self, repo, ran):
        (loss,) = ran.json["lost_work"]
        assert loss["command"] in ran.err
        repo.sandrun("clean", "--keep", "0").exits(0)
        repo.shell(f"{PRUNE}; cd /; {loss['command']}").exits(0)

    def is_whole(self, repo):
        return {name: (repo.dir / name).read_text() for name in MINE} == MINE

    @pytest.mark.parametrize(
        "accident",
        [
            "rm -rf src",
            "git reset -q --hard; git clean -qfd",
            "git stash -qu",
            "echo its > src/a.txt",
            f"git reset -q --hard; git clean -qfd; {PRUNE}",
        ],
    )
    def test_the_printed_command_brings_it_back(self, repo, accident):
        repo.shell("git add -A; git write-tree; git reset -q").exits(0)  # So git has its objects, until a prune.
        shell_agent(repo, accident)
        self.bring_back(repo, repo.run(only_node()).exits(0))
        assert self.is_whole(repo)

    def test_with_many_files_it_touches_no_other(self, repo):
        repo.shell("for n in $(seq 30); do echo $n > src/$n; done").exits(0)
        before = status(repo)
        shell_agent(repo, "rm -rf src")
        self.bring_back(repo, repo.run(only_node()).exits(0))
        assert self.is_whole(repo) and status(repo) == before

    def test_however_the_call_ends(self, repo):
        fake_claude(repo, "os.system('rm -rf src'); fail('broken')")
        self.bring_back(repo, repo.run(only_node()).exits(1))
        assert self.is_whole(repo)

    @pytest.mark.parametrize("first", [{"run": "echo its >> src/a.txt"}, agent_node(prompt="first")])
    def test_after_an_earlier_attempts_node_has_added_to_the_file(self, repo, first):
        shell_agent(repo, "if [ $TASK = first ]; then echo its >> src/a.txt; else git reset -q --hard; fi")
        repo.run({"nodes": {"first": first, "gate": {"run": "switch go"}, "second": agent_node()}}).exits(1)
        repo.flip("go")
        self.bring_back(repo, repo.resume().exits(0))
        assert self.is_whole(repo)

    @pytest.mark.parametrize("kind", ["run", "check"])
    def test_what_is_saved_while_a_command_runs(self, repo, kind):
        repo.shell("git stash -qu").exits(0)
        shell_agent(repo, "git reset -q --hard; git clean -qfd")
        running = repo.start_run({"nodes": {"test": {kind: "mark begun; await go"}, "edit": agent_node()}})
        wait_for(lambda: repo.marks)
        repo.shell("git stash pop").exits(0)
        repo.flip("go")
        self.bring_back(repo, repo.finish(running).exits(0))
        assert self.is_whole(repo)

    def test_an_agent_may_fill_in_what_a_command_made(self, repo):
        shell_agent(repo, "echo its > made")
        ran = repo.run({"nodes": {"scaffold": {"run": "echo todo > made"}, "edit": agent_node()}})
        assert "warning" not in ran.exits(0).err

    def test_in_a_sandbox(self, repo, bubblewrap):
        shell_agent(repo, "rm -rf src")
        sandbox = {**bubblewrap, "mounts": [{"path": str(repo.side), "writable": True}]}
        self.bring_back(repo, repo.run(only_node(sandbox=sandbox, env={"SIDE": str(repo.side)})).exits(0))
        assert self.is_whole(repo)

    def test_after_a_kill_the_resume_finds_it(self, repo):
        shell_agent(repo, "rm -rf src; switch go || { mark waiting; sleep 1000; }")
        running = repo.start_run(only_node())
        wait_for(lambda: repo.marks)
        kill_everything(repo, running)
        repo.flip("go")
        self.bring_back(repo, repo.resume().exits(0))
        assert self.is_whole(repo)

    def killed_after(self, repo, accident):
        shell_agent(repo, f"{accident}; switch go || {{ mark waiting; sleep 1000; }}")
        running = repo.start_run(only_node())
        wait_for(lambda: repo.marks)
        kill_everything(repo, running)

    def clean_and_bring_back(self, repo):
        said = repo.sandrun("clean", "--keep", "0").exits(0).out
        assert not repo.run_folders
        repo.shell(f"{PRUNE}; cd /; {said.partition('To bring it back: ')[2].splitlines()[0]}").exits(0)

    @pytest.mark.parametrize("accident", ["rm -rf src", "git reset -q --hard; git clean -qfd", "echo its > src/a.txt"])
    def test_after_a_kill_with_no_resume_clean_finds_it(self, repo, accident):
        self.killed_after(repo, accident)
        self.clean_and_bring_back(repo)
        assert self.is_whole(repo)

    def test_after_a_kill_that_lost_none_of_it_clean_keeps_nothing(self, repo):
        self.killed_after(repo, "echo its >> src/a.txt")
        assert "uncommitted" not in repo.sandrun("clean", "--keep", "0").exits(0).out
        assert (repo.git("for-each-ref", "refs/sandrun"), repo.run_folders) == ("", [])

    def test_after_a_kill_a_run_stays_until_the_work_can_be_kept(self, repo):
        self.killed_after(repo, "rm -rf src")
        obstacle = repo.write(".git/refs/sandrun", "")
        assert "may hold your uncommitted work" in repo.sandrun("clean", "--keep", "0").exits(0).out
        obstacle.unlink()
        self.clean_and_bring_back(repo)
        assert self.is_whole(repo)

    @needs("git-lfs")
    @pytest.mark.parametrize("command", ["resume", "clean"])
    def test_an_lfs_file_after_a_kill(self, repo, command):
        repo.shell("git lfs install --local; git lfs track '*.bin'; echo mine > data.bin").exits(0)
        self.killed_after(repo, "rm -f data.bin")
        repo.flip("go")
        if command == "resume":
            self.bring_back(repo, repo.resume().exits(0))
        else:
            self.clean_and_bring_back(repo)
        assert (repo.dir / "data.bin").read_text() == "mine\n"

    def test_a_binary_file(self, repo):
        (repo.dir / "tracked.txt").write_bytes(b"\0mine")
        shell_agent(repo, r"printf '\0its' > tracked.txt")
        self.bring_back(repo, repo.run(only_node()).exits(0))
        assert (repo.dir / "tracked.txt").read_bytes() == b"\0mine"

    @needs("git-lfs")
    def test_an_lfs_file(self, repo):
        repo.shell("git lfs install --local; git lfs track '*.bin'; echo mine > data.bin").exits(0)
        shell_agent(repo, "rm data.bin")
        self.bring_back(repo, repo.run(only_node()).exits(0))
        assert (repo.dir / "data.bin").read_text() == "mine\n"

    def test_a_secret_is_named_but_not_stored(self, repo):
        repo.write(".env", "TOKEN=very-private\n")
        shell_agent(repo, "git clean -qfd")
        kept, gone = repo.run(only_node()).exits(0).json["lost_work"]
        assert (kept["files"], gone["files"], gone["command"]) == (["src/new [1].txt"], [".env"], None)
        assert "very-private" not in repo.everything_recorded() + repo.git("log", "--all", "--patch")

    @pytest.mark.parametrize(
        ("first", "second"),
        [
            ("echo its >> src/a.txt", "sed -i s/its/better/ src/a.txt"),
            ("git add -A; git commit -qm all", "echo its > src/a.txt"),
            ("mv src moved", "touch other"),
            ("echo its | tee made tracked.txt", "rm made; git checkout -q tracked.txt"),
        ],
    )
    def test_what_loses_none_of_it_gets_no_warning(self, repo, first, second):
        shell_agent(repo, f"if [ $CALL = 1 ]; then {first}; else {second}; fi")
        assert "warning" not in repo.run({"nodes": {"first": agent_node(), "second": agent_node()}}).exits(0).err


class TestUnfinishedOperations:
    @pytest.fixture(autouse=True)
    def _with_a_branch_in_conflict(self, repo):
        other = "git switch -qc other; echo other > tracked.txt; git commit -qam other; git switch -q main"
        repo.shell(f"{other}; echo main > tracked.txt; git commit -qam main").exits(0)

    @pytest.mark.parametrize("keys", [{}, {"worktree": MERGE, "repeat": {"max": 3}, "check": "true"}])
    @pytest.mark.parametrize(
        "script",
        [
            "git rebase other",
            "git merge other",
            "git merge other; echo both > tracked.txt; git add .",
            "git cherry-pick other",
            "git format-patch -1 --stdout other | git am",
        ],
    )
    def test_the_node_fails_until_it_is_finished_or_undone(self, repo, script, keys):
        shell_agent(repo, f"if [ $CALL = 1 ]; then {script}; else touch new; fi")
        error = repo.run(only_node(**keys)).exits(1).error
        assert ("unfinished" in error["message"], error["retryable"], len(calls(repo))) == (True, False, 1)
        assert "unfinished" in repo.resume().exits(1).error["message"]
        repo.shell(error["hint"].split("`")[1]).exits(0)
        repo.resume().exits(0)

    def test_a_conflict_of_no_operation(self, repo):
        shell_agent(repo, "git merge --squash other")
        assert "a conflict unfinished with conflicts in tracked.txt" in repo.run(only_node()).exits(1).error["message"]

    def test_an_agent_that_is_to_resolve_a_merge_need_not_commit_it(self, repo):
        repo.shell("git merge other").exits(1)
        fake_claude(repo, "tool(); switch('go') or fail('broken'); os.system('echo both > tracked.txt'); answer('ok')")
        repo.run(only_node()).exits(1)
        repo.flip("go")
        repo.resume().exits(0)

    def test_but_must_resolve_it(self, repo):
        repo.shell("git merge other").exits(1)
        shell_agent(repo, "touch new")
        assert "conflicts in tracked.txt" in repo.run(only_node()).exits(1).error["message"]


class TestTheStash:
    @pytest.fixture(autouse=True)
    def _with_an_entry(self, repo):
        repo.shell("echo mine >> tracked.txt; git stash push -qm 'my idea'").exits(0)

    @pytest.mark.parametrize("script", ["git stash pop", "git stash clear", "tidy-up"])
    def test_an_entry_that_the_agent_takes_is_put_back(self, repo, script):
        repo.program("tidy-up", "git stash pop")
        before = repo.git("stash", "list", "--format=%H %gs")
        shell_agent(repo, f"touch new; test $CALL = 2 || {script}")
        error = repo.run(only_node(worktree=MERGE)).exits(1).error
        assert ("my idea" in error["message"], repo.git("stash", "list", "--format=%H %gs")) == (True, before)
        repo.git("-C", error["worktree"], "checkout", "tracked.txt")
        repo.resume().exits(0)
        assert (text_on(repo, "main", "tracked.txt"), "new" in files_on(repo, "main")) == ("original\n", True)

    def test_the_user_may_pop_it_while_the_agent_edits_the_same_file(self, repo):
        run_while(repo, "echo its >> tracked.txt", "git stash pop", worktree=True).exits(0)
        assert repo.git("stash", "list") == ""

    def test_the_agent_may_pop_its_own(self, repo):
        shell_agent(repo, "echo its >> tracked.txt; git stash; git stash pop")
        repo.run(only_node(worktree=MERGE)).exits(0)
        assert len(repo.git("stash", "list").splitlines()) == 1


class TestAWriteToTheCheckout:
    @pytest.mark.parametrize(
        ("script", "named"),
        [
            ("echo x >> CHECKOUT/tracked.txt", "tracked.txt"),
            ("echo x > 'CHECKOUT/a new file'", "a new file"),
            ("rm -r CHECKOUT/src", "src/a"),
            ("cd CHECKOUT/src && echo x > a", "src/a"),
            ("cd CHECKOUT; echo x > tracked.txt; git commit -qam stray", "tracked.txt"),
            ("echo x > ~/../work/src/a", "src/a"),
            ("echo x >../../../../work/src/a", "src/a"),
        ],
    )
    def test_it_fails_the_node(self, repo, script, named):
        commit_files(repo, {"src/a": "a\n"})
        shell_agent(repo, f"touch new; {script.replace('CHECKOUT', str(repo.dir))}")
        assert f"changed {named} in your checkout" in repo.run(only_node(worktree=MERGE)).exits(1).error["message"]
        assert "new" not in files_on(repo, "main")

    def test_the_agent_may_read_there_while_the_user_works_on_other_files(self, repo):
        commit_files(repo, {"mine": ""})
        repo.shell("git switch -qc other; touch landed; git add .; git commit -qm x; git switch -q main", env=LONG_AGO)
        repo.write("tracked.txt", "edited before\n")
        script = f"cat {repo.dir}/tracked.txt {repo.dir}/landed; ls {repo.dir}; echo its > mine"
        run_while(repo, script, "echo x > mine; git merge -q --ff-only other", worktree=True).exits(0)


class TestAnIdleAgent:
    def test_one_that_called_no_tool_and_changed_nothing_is_quoted(self, repo):
        fake_claude(repo, f"'tool' in prompt and tool(); answer('{SIGNAL}' if 'signal' in prompt else 'What task?')")
        nodes = {
            "idle": agent_node(),
            "looked": agent_node(prompt="tool"),
            "done": agent_node(prompt="signal"),
            "reader": agent_node(permissions="read-only"),
            "free": agent_node(expect={"changes": "any"}),
        }
        (warning,) = [line for line in repo.run({"nodes": nodes}).exits(0).err.splitlines() if "warning" in line]
        assert "idle" in warning and "What task?" in warning

    @pytest.mark.parametrize(("second", "code"), [("true", 1), ("touch more", 0)])
    def test_in_a_list_expect_changes_judges_the_one_that_answered(self, repo, second, code):
        fake_claude(repo, "open('half', 'w').close(); fail('overloaded', 529)")
        workflow = only_node(agent=["claude", "backup"], expect={"changes": True})
        ran = repo.run({"providers": {"backup": {"command": ["sh", "-c", f"{second}; echo ok"]}}, **workflow})
        assert ("changed nothing" in ran.exits(code).err) == bool(code)


def test_git_opens_no_editor_unless_the_workflow_names_one(repo):
    amend = {"run": "git commit -q --amend"}
    nodes = {"usual": amend, "own": {**amend, "env": {"GIT_EDITOR": "mark own; :"}}}
    repo.run({"nodes": nodes}, env={"GIT_EDITOR": "mark users; :", "EDITOR": "mark users; :"}).exits(0)
    assert repo.marks == ["own"]


def test_each_live_worktree_of_any_run_has_a_port_of_its_own(repo):
    repo.python_program("serve", "import socket; socket.create_server(('127.0.0.1', int(os.environ['SANDRUN_PORT'])))")
    workflow = in_worktree("serve; mark $SANDRUN_PORT; await go", True, for_each=[1, 2], check="mark $SANDRUN_PORT")
    repo.write("flow.yaml", workflow)
    runs = [repo.start("sandrun", "run", "flow.yaml") for _ in range(2)]
    wait_for(lambda: len(repo.marks) == 4)
    ports = repo.take_marks()
    repo.flip("go")
    assert [repo.finish(each).code for each in runs] == [0, 0]
    assert len(set(ports)) == 4 and sorted(repo.marks) == sorted(ports)


def test_the_summary_names_the_files_that_were_changed(repo):
    commit_files(repo, {"back": "same\n"})
    shell_agent(repo, "touch by-agent; echo other > back")
    nodes = {
        "edit": agent_node(check="touch by-check"),
        "command": {"run": "echo x > tracked.txt; touch report; echo same > back; switch go"},
        "apart": {"run": "touch in-worktree", "worktree": True},
    }
    repo.run({"nodes": nodes}).exits(1)
    repo.flip("go")
    ran = repo.resume().exits(0)
    assert ran.json["changed_files"] == ["by-agent", "in-worktree", "tracked.txt"]
    assert "changed   by-agent, in-worktree, tracked.txt" in ran.err

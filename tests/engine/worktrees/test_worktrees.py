"""What a worktree gives a node, and what becomes of the work."""

import pytest

from tests.support.project import wait_for
from tests.support.repository import (
    branches,
    files_on,
    hook,
    in_worktree,
    kept_files,
    kept_folder,
    status,
    worktree_folders,
)


def test_the_work_is_committed_on_its_own_branch_and_the_checkout_is_untouched(repo):
    workflow = in_worktree("echo new > new.txt; rm tracked.txt; pwd", True)
    workflow["nodes"]["after"] = {"value": ["{{ nodes.work.branch }}", "{{ nodes.work.commits }}"]}
    ran = repo.run(workflow).exits(0)
    branch, commits = ran.output
    assert branch == f"sandrun/{ran.json['run_id']}/work"
    assert commits == repo.git("rev-list", f"main..{branch}").split()
    assert (files_on(repo, branch), files_on(repo, "main"), status(repo)) == (["new.txt"], ["tracked.txt"], "")
    assert ran.nodes["work"]["output"].startswith(str(repo.home))
    assert worktree_folders(repo) == []
    assert ran.json["worktrees"] == [
        {"node": "work", "path": None, "branch": branch, "commits": commits, "merged": False, "kept_files": None}
    ]
    assert f"1 commit on {branch}" in ran.err


@pytest.mark.slow
def test_twenty_items_merge_ten_times_in_a_row(repo):
    workflow = in_worktree('echo "$N" > "file-$N"', for_each=list(range(20)), env={"N": "{{ run.id }}-{{ item }}"})
    for runs in range(1, 11):
        ran = repo.run(workflow, "--max-parallel", "20").exits(0)
        assert "warning" not in ran.err
        assert len(list(repo.dir.glob("file-*"))) == 20 * runs
    assert (status(repo), branches(repo), worktree_folders(repo)) == ("", ["main"], [])
    repo.git("fsck", "--no-dangling")


@pytest.mark.slow
def test_two_runs_at_once_share_no_branch_and_prune_nothing(repo):
    bystander = repo.side / "on-a-drive-that-is-not-mounted"
    repo.git("worktree", "add", "--quiet", "-b", "bystander", bystander)
    bystander.rename(repo.side / "elsewhere")
    script = 'mark "$(git branch --show-current)"; await go; echo "$N" > "file-$N"'
    workflow = in_worktree(script, for_each=list(range(20)), env={"N": "{{ run.id }}-{{ item }}"})
    runs = [repo.start_run(workflow, "--max-parallel", "20")]
    runs.append(repo.start("sandrun", "run", "flow.yaml", "--max-parallel", "20"))
    wait_for(lambda: len(repo.marks) == 40)
    repo.flip("go")
    for run in runs:
        assert "warning" not in repo.finish(run).exits(0).err
    assert len(set(repo.marks)) == len(list(repo.dir.glob("file-*"))) == 40
    assert (status(repo), branches(repo), worktree_folders(repo)) == ("", ["bystander", "main"], [bystander])


@pytest.mark.slow
def test_a_named_branch_is_one_runs_at_a_time_and_is_then_continued(repo):
    workflow = in_worktree("mark in; await go; echo more >> log.txt", {"branch": "work/shared"})
    first = repo.start_run(workflow)
    wait_for(lambda: repo.marks)
    second = repo.run(workflow).exits(1)
    assert second.error["type"] == "GitError"
    assert f"{worktree_folders(repo)[0]} cannot be taken over" in second.error["message"]
    repo.flip("go")
    repo.finish(first).exits(0)
    repo.sandrun("resume", second.json["run_id"]).exits(0)
    assert repo.git("show", "work/shared:log.txt") == "more\nmore\n"


def test_two_items_never_share_a_branch_even_one_after_the_other(repo):
    workflow = in_worktree("echo x >> x", {"branch": "work/{{ item }}"}, for_each=["a b", "a, b"], max_parallel=1)
    assert "work[0: a b] has the branch work/a-b too" in repo.run(workflow).exits(1).error["message"]


@pytest.mark.slow
def test_the_whole_workflow_with_items_merged_into_it(repo):
    items = {"run": 'touch "$F"', "env": {"F": "{{ item }}"}, "for_each": ["a", "b"], "worktree": {"merge": True}}
    workflow = {
        "worktree": {"branch": "feature", "message": "Add {{ nodes.list.output.split() | length }} files"},
        "nodes": {"items": items, "list": {"run": "ls | tee ../list; mv ../list ."}},
        "finally": {"tidy": {"run": "test -e list && mark tidied in the worktree"}},
        "output": "{{ worktree.branch }} from {{ worktree.base }}",
    }
    assert repo.run(workflow).exits(0).output == f"feature from {repo.git('rev-parse', 'main').strip()}"
    assert files_on(repo, "feature") == ["a", "b", "list", "tracked.txt"]
    assert repo.git("log", "-1", "--format=%s", "feature") == "Add 3 files\n"
    assert (branches(repo), files_on(repo, "main"), len(repo.marks)) == (["feature", "main"], ["tracked.txt"], 1)


def test_a_later_worktree_starts_from_what_was_merged_or_from_its_base(repo):
    repo.git("tag", "v1")
    nodes = {
        "one": {"run": "touch one", "worktree": {"merge": True}},
        "two": {"run": "ls", "worktree": True},
        "old": {"run": "ls", "worktree": {"base": "v1"}},
    }
    ran = repo.run({"nodes": nodes}).exits(0)
    assert (ran.nodes["two"]["output"], ran.nodes["old"]["output"]) == ("one\ntracked.txt", "tracked.txt")


@pytest.mark.parametrize(
    "script",
    [
        "rm tracked.txt; mkdir tracked.txt; touch tracked.txt/inner",
        "git mv tracked.txt 'a name*with?\"marks\"'; touch -- -n $'line\\nbreak' ':(top)x' é",
        "chmod +x tracked.txt; ln -s tracked.txt link",
        "touch a; git add a; git commit -qm own; echo more > a; touch b; git add -N b; touch c; git add c; rm c",
        "git switch -qc the-agents-own; touch a; git add a; git commit -qm own; touch b",
    ],
)
def test_the_checkout_ends_up_as_the_node_left_its_worktree(repo, script):
    listing = "find . -name .git -prune -o -name flow.yaml -o -printf '%p %y %m %l\\n' | sort"
    ran = repo.run(in_worktree(f"{script}; {listing}")).exits(0)
    assert repo.shell(listing).out == ran.output + "\n"
    assert (status(repo), worktree_folders(repo)) == ("", [])


def test_work_left_off_the_branch_fails_and_is_kept(repo):
    repo.commit()
    ran = repo.run(in_worktree("git switch -q --detach HEAD~; touch a; git add a; git commit -qm aside")).exits(1)
    assert "left on a detached HEAD" in ran.error["message"]
    assert (worktree_folders(repo)[0] / "a").exists()


def test_a_repository_made_inside_the_worktree_is_not_deleted(repo):
    ran = repo.run(in_worktree("git init -q inner; cd inner; touch a; git add a; git commit -qm a", True)).exits(0)
    assert "inner is a repository of its own" in ran.err
    assert "inner is a repository of its own" in repo.sandrun("clean").exits(0).out
    assert (worktree_folders(repo)[0] / "inner/a").exists()


class TestCopy:
    @pytest.fixture(autouse=True)
    def untracked_files(self, repo):
        repo.write("config/tracked.ini", "old\n")
        repo.write(".gitignore", "flow.yaml\npackages/\n")
        repo.commit()
        for name in (".env", "config/local.ini", "packages/lib/index.js"):
            repo.write(name, "private\n")

    def run(self, repo, script):
        return repo.run(in_worktree(script, {"copy": [".en*", "config", "packages"], "merge": True}))

    def test_copies_are_there_but_never_committed(self, repo):
        script = "cat .env config/local.ini packages/lib/index.js; echo new | tee config/{tracked,new}.ini; git add -A"
        assert self.run(repo, script).exits(0).output.count("private") == 3
        assert files_on(repo, "main") == ["config/new.ini", "config/tracked.ini", "tracked.txt"]
        assert ((repo.dir / "config/tracked.ini").read_text(), worktree_folders(repo)) == ("new\n", [])

    def test_an_edit_to_one_is_not_lost(self, repo):
        err = self.run(repo, "echo added >> .env").exits(0).err
        assert f"{kept_folder(repo)}: .env" in err
        assert kept_files(repo) == {".env": "private\nadded\n"}
        assert (repo.dir / ".env").read_text() == "private\n"

    def test_one_that_a_node_committed_is_not_merged(self, repo):
        assert "a node committed .env" in self.run(repo, "git add -A; git commit -qm all").exits(1).error["message"]
        assert ".env" not in files_on(repo, "main")

    def test_one_that_is_added_later_arrives_on_resume(self, repo):
        assert "finds no untracked file `.evn`" in repo.run(in_worktree("cat .env", {"copy": ".evn"})).exits(1).err
        repo.edit(".evn", ".env")
        assert repo.resume().exits(0).output == "private"


class TestWhereItStarts:
    def test_no_repository(self, project):
        ran = project.run(in_worktree("true")).exits(2)
        assert (ran.error["type"], project.run_folders) == ("RepositoryError", [])
        assert f"needs a git repository, and {project.dir} is in none" in ran.err

    def test_no_commit(self, project):
        project.git("init", "--quiet")
        assert "needs a commit to start from" in project.run(in_worktree("true")).exits(2).err

    def test_a_repository_that_an_earlier_node_makes(self, project):
        workflow = in_worktree("touch made")
        workflow["nodes"] = {"init": {"run": "git init -q; git commit -q --allow-empty -m a"}, **workflow["nodes"]}
        project.run(workflow).exits(0)
        assert (project.dir / "made").exists()

    def test_a_detached_head_works_but_cannot_be_merged_into(self, repo):
        repo.git("switch", "--quiet", "--detach")
        assert "began on a detached HEAD" in repo.run(in_worktree("touch a")).exits(2).err
        repo.run(in_worktree("touch a", {"branch": "work"})).exits(0)
        assert files_on(repo, "work") == ["a", "tracked.txt"]

    @pytest.mark.parametrize("is_tracked", [True, False])
    def test_a_subfolder(self, repo, is_tracked):
        repo.write("sub/folder/flow.yaml", in_worktree("cat .env > made", {"merge": True, "copy": ".env"}))
        if is_tracked:
            repo.write("sub/folder/kept", "")
            repo.commit()
        repo.write("sub/folder/.env", "private")
        repo.sandrun("run", "flow.yaml", cwd=repo.dir / "sub/folder").exits(0)
        assert (repo.dir / "sub/folder/made").read_text() == "private"

    def test_the_users_own_linked_worktree(self, repo):
        repo.git("worktree", "add", "--quiet", "-b", "side", repo.side / "tree")
        repo.sandrun("run", repo.write("flow.yaml", in_worktree("touch made")), cwd=repo.side / "tree").exits(0)
        assert ((repo.side / "tree/made").exists(), files_on(repo, "main")) == (True, ["tracked.txt"])

    def test_no_identity_is_refused_before_the_work(self, repo):
        repo.env = {name: value for name, value in repo.env.items() if not name.endswith(("_NAME", "_EMAIL"))}
        repo.git("config", "user.useConfigOnly", "true")
        assert "git config user.name" in repo.run(in_worktree("mark ran")).exits(2).err
        assert repo.marks == []

    def test_a_git_hooks_variables_do_not_turn_it_to_the_checkout(self, repo):
        env = {"GIT_DIR": str(repo.dir / ".git"), "GIT_INDEX_FILE": str(repo.dir / ".git/index")}
        repo.run(in_worktree("touch a; git add a; git commit -qm a", {"branch": "work"}), env=env).exits(0)
        assert (files_on(repo, "work"), files_on(repo, "main")) == (["a", "tracked.txt"], ["tracked.txt"])

    def test_an_unknown_base(self, repo):
        workflow = in_worktree("true", {"base": "{{ env.BASE }}"})
        assert "no branch or commit `--help`" in repo.run(workflow, env={"BASE": "--help"}).exits(1).err

    def test_a_git_that_cannot_merge_aside(self, repo):
        repo.program("git", '[[ $* = *version ]] && echo "git version 2.34.1" || PATH=${PATH#*:} exec git "$@"')
        assert "needs git 2.38 or later, and this is 2.34" in repo.run(in_worktree("true")).exits(2).err


def test_a_failing_commit_hook_is_named_and_the_work_is_not_redone(repo):
    hook(repo, "commit-msg", 'grep -q ^feat: "$1" || { echo "start with feat:" >&2; exit 1; }')
    workflow = in_worktree("mark ran; touch a; echo a file", {"merge": True, "message": "Add {{ nodes.work.output }}"})
    ran = repo.run(workflow).exits(1)
    assert (ran.error["type"], ran.error["detail"], ran.statuses) == (
        "GitError",
        "start with feat:",
        {"work": "failed"},
    )
    assert "reject the commit message `Add a file`" in ran.err and "worktree.message" in ran.error["hint"]
    repo.edit("Add {{", "feat:{{")
    assert repo.resume().exits(0).output == "a file"
    assert (repo.marks, repo.git("log", "-1", "--format=%s")) == (["ran"], "feat:a file\n")


@pytest.mark.slow
def test_a_git_step_that_hangs_is_ended_and_named(repo):
    hook(repo, "pre-commit", "echo linting; sleep 1000")
    error = repo.run(in_worktree("touch a", {"timeout": "3s"})).exits(1).error
    assert error["message"].startswith("git commit did not finish within its timeout of 3s")
    assert (error["detail"], error["retryable"]) == ("linting", True)


@pytest.mark.slow
def test_a_title_cannot_become_an_option_a_path_or_a_revision(repo):
    titles = {
        "--force -D main": "force-D-main",
        "../../../../escape": "escape",
        "/etc/passwd": "etc-passwd",
        "@{-1}": "1",
        "Fix: crash in foo.lock": "Fix-crash-in-foo-lock",
        "x.lock": "x-lock",
        "$(touch y) `id`;\n~^:?*[\\": "touch-y-id",
        "Größe 直す": "Größe-直す",
        "feature/kept-1.2": "feature/kept-1.2",
    }
    odd = ["", "?!", "long " * 100 + "a", "long " * 100 + "b", "長" * 300]
    ran = repo.run(in_worktree("git branch --show-current", {"branch": "{{ item }}"}, for_each=[*titles, *odd])).exits(
        0
    )
    assert ran.output[: len(titles)] == list(titles.values())
    assert sorted(branches(repo)) == sorted({*ran.output, "main"}) and len(set(ran.output)) == len(titles) + len(odd)


@pytest.mark.parametrize("title", ["HEAD", "refs/tags/v1", "main"])
def test_a_title_that_names_something_else_is_refused(repo, title):
    error = repo.run(in_worktree("mark ran", {"branch": "{{ item }}"}, for_each=[title])).exits(1).error
    assert (error["type"], title in error["message"], repo.marks) == ("GitError", True, [])


def test_a_secret_reaches_no_commit_message_and_no_branch(repo):
    env = {"API_TOKEN": "hunter2hunter2"}
    repo.run(in_worktree("touch a", {"merge": True, "message": "Use {{ env.API_TOKEN }}"}), env=env).exits(0)
    assert "holds a secret" in repo.run(in_worktree("true", {"branch": "x-{{ env.API_TOKEN }}"}), env=env).exits(1).err
    assert "hunter2" not in repo.git("log", "--all", "--decorate") + repo.everything_recorded()


def test_the_files_that_init_wrote_are_not_named_as_left_out(repo):
    repo.sandrun("init", "flows/fix.yaml").exits(0)
    assert (repo.dir / "flows/fix.test.yaml").exists()
    repo.write("flows/fix.yaml", in_worktree("touch new"))
    assert "leaves out" not in repo.sandrun("run", "flows/fix.yaml").exits(0).err

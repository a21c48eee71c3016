"""A run that is exported and imported goes on where it stopped, and an import loses nothing."""

import shutil
import zipfile

import pytest

from tests.records.test_released_formats import kept_worktree  # noqa: F401
from tests.support.agents import calls, fake_claude
from tests.support.moving import elsewhere, export, move, publish, snapshot
from tests.support.project import wait_for
from tests.support.repository import branches, status, worktree_folders
from tests.support.shell_agent import agent, workflow

IN_A_WORKTREE = """
nodes:
  work:
    worktree: {merge: true}
    nodes:
      edit: {run: mark edit; echo new > new.txt; echo more >> tracked.txt}
      test: {run: mark test; switch go}
"""
IN_THE_CHECKOUT = """
nodes:
  edit: {run: mark edit; echo new > new.txt; echo more >> tracked.txt}
  test: {run: mark test; switch go}
"""


@pytest.fixture
def repo(repo):
    repo.write("doomed.txt", "doomed\n")
    repo.commit()
    publish(repo)
    return repo


def finish(other, *flags):
    other.flip("go")
    return other.resume(*flags).exits(0)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["id", "last", "file"])
def test_a_moved_run_pays_and_posts_once_and_keeps_every_edit(repo, server, way):
    script = """
        os.system("echo 1 > committed.txt; git add committed.txt; git commit -qm Mine; rm doomed.txt")
        os.system("echo more >> tracked.txt; mkdir bin; echo : > bin/tool; chmod +x bin/tool; ln -s bin/tool link")
        open(b"odd \\xff%41.txt", "w").write("odd")
        answer("Done in " + os.getcwd())
    """
    fake_claude(repo, script)
    flow = f"""
    inputs: {{place: {{type: string}}}}
    nodes:
      long: {{run: 'mark long; for n in $(seq 3000); do pwd; done; echo plan > "$SANDRUN_ARTIFACTS/plan"'}}
      post:
        http: {{url: "{server.url}/hook", method: POST, body: "{{{{ inputs.place }}}} {{{{ nodes.long.output }}}}"}}
      work:
        worktree: {{merge: true}}
        nodes:
          edit: {{agent: claude, prompt: "Follow {{{{ run.artifacts }}}}/plan"}}
          read: {{run: [mark, "{{{{ nodes.edit.output }}}}"], idempotent: false}}
          test: {{run: 'mark test; switch go && cat "$SANDRUN_ARTIFACTS/plan" > plan.txt'}}
    """
    run_id = repo.run(flow, "-i", f"place={repo.dir}/docs").exits(1).json["run_id"]
    other = move(repo, "--depth=1")
    other.flip("go")
    by_file = ("run", "flow.yaml", "--resume", "-i", f"place={other.dir}/docs")
    command = {"id": ("resume", run_id), "last": ("resume", "last"), "file": by_file}[way]
    ran = other.sandrun(*command, "--json").exits(0)
    assert (ran.json["run_id"], other.marks, len(calls(other)), len(server.requests)) == (run_id, ["test"], 1, 1)
    assert "was changed" not in ran.err and ran.nodes["long"]["output"].split("\n") == [str(other.dir)] * 3000
    shown = other.shell("cat committed.txt tracked.txt plan.txt odd*; ./link && ! test -e doomed.txt").exits(0)
    assert (shown.out, status(other), branches(other)) == ("1\noriginal\nmore\nplan\nodd", "", ["main"])


@pytest.mark.parametrize("start", ["true", "git switch -qc mine", "git switch -q --detach"])
@pytest.mark.slow
def test_commits_and_staged_edits_in_the_checkout_move_with_their_branch(repo, start):
    flow = f"""
    nodes:
      commit: {{run: mark commit; {start}; echo 1 > one.txt; git add one.txt; git commit -qm One}}
      add: {{run: mark add; echo 2 > two.txt; touch $(printf "\\377"); git add -A}}
      edit: {{run: mark edit; git rm -q doomed.txt; echo 3 >> tracked.txt}}
      test: {{run: mark test; switch go}}
    """
    repo.run(flow).exits(1)
    look = "git status --porcelain; git branch --show-current; git rev-parse HEAD; git diff HEAD"
    before = repo.shell(look).out
    other = move(repo)
    assert other.shell(look).out == before
    finish(other)
    assert other.marks == ["test"]


@pytest.mark.slow
def test_merged_items_are_reused_and_the_failed_one_goes_on(repo):
    flow = """
    keep_going: true
    nodes:
      each:
        for_each: [a, b]
        worktree: {merge: true}
        nodes:
          edit: {run: [sh, -c, "mark edit; echo x > {{ item }}.txt"], expect: {files: ["{{ item }}.txt"]}}
          test: {run: [sh, -c, "mark {{ item }}; test {{ item }} = a || switch go"]}
    """
    repo.run(flow).exits(1)
    finish(other := move(repo))
    assert (other.marks, other.shell("cat a.txt b.txt").out) == (["b"], "x\nx\n")


@pytest.mark.slow
@pytest.mark.parametrize("is_answered", [True, False])
def test_a_question_and_its_answer_move(repo, is_answered):
    repo.run(IN_A_WORKTREE.replace("test: {run: mark test; switch go}", "ok: {ask: Merge it?}")).exits(3)
    if is_answered:
        repo.sandrun("answer", "last", "approve").exits(0)
    other = move(repo)
    if not is_answered:
        other.resume().exits(3)
        other.sandrun("answer", "last", "approve").exits(0)
    other.resume().exits(0)
    assert (other.marks, (other.dir / "new.txt").read_text()) == ([], "new\n")


SESSIONS = """
nodes:
  plan: {agent: claude, prompt: Plan.}
  test: {run: test -e go}
  build: {agent: claude, prompt: Build., session: {continue: plan}}
"""


def test_a_session_that_stayed_behind_is_never_carried_on(project):
    fake_claude(project, "answer('Done')")
    project.run(SESSIONS).exits(1)
    other = move(project)
    other.write("go", "")
    refused = other.resume().exits(2)
    assert "--from plan" in refused.err and len(calls(other)) == 1
    other.resume("--from", "plan").exits(0)
    assert [call["prompt"].strip() for call in calls(other)] == ["Plan.", "Plan.", "Build."]


def test_a_session_that_nothing_needs_any_more_is_no_obstacle(project):
    fake_claude(project, "answer('Done')")
    project.run(SESSIONS.replace("  test: {run: test -e go}\n", "") + "  test: {run: switch go}").exits(1)
    finish(other := move(project))
    assert len(calls(other)) == 2


def test_a_run_outside_git_moves_without_its_files_and_says_so(project):
    project.run(IN_THE_CHECKOUT).exits(1)
    said = project.sandrun("export", "last", "-o", project.side / "run.zip").exits(0).err
    finish(other := move(project))
    assert "copy them yourself" in said and other.marks == ["test"]


@pytest.mark.slow
def test_an_export_holds_no_copy_ignored_file_or_login_and_names_what_is_not_masked(repo):
    repo.shell("echo ignored.key >> .git/info/exclude; echo Hidden1 | tee ignored.key local.cfg .env").exits(0)
    flow = IN_A_WORKTREE.replace("merge: true", "copy: [local.cfg, ignored.key]").replace("mark edit", "echo $MY_TOKEN")
    flow = flow.replace("mark test", "echo more >> local.cfg")
    flow = flow.replace("nodes:\n  work", """nodes:\n  note: {run: 'echo x > "$SANDRUN_ARTIFACTS/x"'}\n  work""")
    run_id = repo.run(flow, env={"MY_TOKEN": "Hidden2abcdefgh"}).exits(1).json["run_id"]
    (login := repo.home / "sessions" / run_id / "opencode/auth.json").parent.mkdir(parents=True)
    login.write_text("Hidden3")
    ran = repo.sandrun("export", "last", "-o", archive := repo.side / "run.zip").exits(0)
    assert "not masked: uncommitted files, artifacts" in ran.out and archive.stat().st_mode & 0o077 == 0
    with zipfile.ZipFile(archive) as zipped:
        assert [name for name in zipped.namelist() if b"Hidden" in zipped.read(name)] == []
    other = elsewhere(repo)
    other.write("local.cfg", "its own")
    other.sandrun("import", archive).exits(0)
    assert (worktree_folders(other)[0] / "local.cfg").read_text() == "its own"
    other.flip("go")
    assert "was changed" not in other.resume(env={"MY_TOKEN": "Hidden2abcdefgh"}).exits(0).err


@pytest.mark.slow
def test_set_up_that_says_it_is_idempotent_runs_again_once_if_its_ignored_files_stayed_behind(repo):
    repo.shell("echo packages >> .gitignore; git commit -qam Ignore; git push -q origin main").exits(0)
    set_up = """
      install: {run: mark install; touch packages, idempotent: true}
      other: {run: mark other}
      edit:"""
    flow = IN_A_WORKTREE.replace("\n      edit:", set_up)
    repo.run(flow.replace("switch go", "switch go && cat packages")).exits(1)
    assert "git ignores them: packages" in repo.sandrun("export", "last", "-o", repo.side / "run.zip").err
    other = move(repo)
    assert "these commands do not run again: other" in other.resume().exits(1).err
    finish(other)
    assert other.marks == ["install", "test", "test"]


CHECKED = """
nodes:
  edit:
    run: mark edit; echo more >> tracked.txt; rm doomed.txt; mkdir -p a/b; head -c 17000000 /dev/zero > a/b/huge
    check: mark check
  test: {run: mark test; switch go}
"""


@pytest.mark.slow
@pytest.mark.parametrize("around", ["", "worktree: {merge: true}"])
def test_a_pass_holds_over_two_moves_whatever_private_or_huge_files_there_are(repo, around):
    repo.shell("echo PASSWORD=Hidden1 > .env; echo mine > notes.txt").exits(0)
    repo.run(around + CHECKED).exits(1)
    second = move(repo)
    second.write(".env", "PASSWORD=another\n")
    assert "was changed" not in second.resume().exits(1).err and second.marks == ["test"]
    archive, third = export(second), elsewhere(second, name="a third")
    third.sandrun("import", archive).exits(0)
    assert "was changed" not in finish(third).err and third.marks == ["test", "test"]


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_change_before_or_after_the_move_is_named_and_checked(repo, when):
    repo.run(CHECKED.replace("mark edit;", "").replace("    check:", "    idempotent: false\n    check:")).exits(1)
    change = "echo mine >> tracked.txt; echo 1 | dd of=a/b/huge conv=notrunc"
    repo.shell(change if when == "before" else "true").exits(0)
    other = move(repo)
    other.shell(change if when == "after" else "true").exits(0)
    assert "since the last attempt: a/b/huge, tracked.txt" in finish(other).err
    assert other.marks == ["check", "test"]


@pytest.mark.slow
def test_the_edits_of_an_agent_that_was_killed_count_as_its_changes_after_a_move(repo):
    fake_claude(repo, "os.system('echo fix > fix.txt; mark fixed; await go'); answer('Done')")
    repo.write("notes.txt", "mine\n")
    running = repo.start_run("nodes: {fix: {agent: claude, prompt: Fix., expect: {changes: true}}}")
    wait_for(lambda: "fixed" in repo.marks)
    running.kill()
    running.wait()
    finish(move(repo))


def test_an_export_holds_no_earlier_version_of_a_file_and_no_login_that_a_node_edited(repo):
    repo.shell("echo Hidden1 > draft.txt; echo Hidden2 > .env").exits(0)
    repo.run("nodes: {edit: {run: echo more >> .env; false}}").exits(1)
    (repo.dir / "draft.txt").unlink()
    with zipfile.ZipFile(export(repo)) as zipped:
        assert [name for name in zipped.namelist() if "snapshots" in name or b"Hidden" in zipped.read(name)] == []


@pytest.mark.slow
def test_a_killed_run_moves_with_the_edits_of_the_node_that_was_cut_off(repo):
    running = repo.start_run(IN_A_WORKTREE.replace("mark test; switch go", "echo x >> half.txt; mark test; await go"))
    wait_for(lambda: "test" in repo.marks)
    running.kill()
    running.wait()
    finish(other := move(repo), "--accept-changes")
    assert (other.marks, other.shell("cat new.txt half.txt").out) == (["test"], "new\nx\nx\n")


def test_a_live_run_is_not_exported(project):
    running = project.start_run("nodes: {a: {run: mark begun; await go}}")
    wait_for(lambda: project.marks)
    assert "still running" in project.sandrun("export", "last", "-o", "run.zip").exits(2).err
    project.flip("go")
    project.finish(running).exits(0)
    assert not (project.dir / "run.zip").exists()


@pytest.mark.slow
@pytest.mark.parametrize("flow", [IN_A_WORKTREE, IN_THE_CHECKOUT])
def test_the_same_archive_changes_nothing_an_older_is_refused_and_a_newer_replaces(repo, flow):
    repo.run(flow.replace("mark test", "mark test; echo again >> new.txt")).exits(1)
    first, other = shutil.copy(export(repo), repo.side / "first.zip"), elsewhere(repo)
    other.sandrun("import", first).exits(0)
    before = snapshot(other)
    assert "here already" in other.sandrun("import", first).exits(0).out and snapshot(other) == before
    other.resume().exits(1)
    before = snapshot(other)
    assert (
        "attempts that the archive lacks" in other.sandrun("import", first).exits(2).err and snapshot(other) == before
    )
    mine = [*worktree_folders(repo), repo.dir][0] / "tracked.txt"
    mine.write_text("my own edit")
    assert "in the way: tracked.txt" in repo.sandrun("import", export(other)).exits(2).err
    mine.write_text("original\nmore\n")
    repo.sandrun("import", export(other)).exits(0)
    assert finish(repo).json["attempt"] == 3 and (repo.dir / "new.txt").read_text() == "new\n" + "again\n" * 3


@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        ("echo mine >> tracked.txt", "in the way: tracked.txt"),
        ("echo new.txt >> .git/info/exclude; echo mine > new.txt", "in the way: new.txt"),
        ("mkdir new.txt; echo mine > new.txt/inner", "in the way: new.txt/inner"),
        ("echo mine > tracked.txt; git commit -qam Mine", "has commits here"),
        ("rm -rf .git; git init -q; git commit -qm Other --allow-empty", "another repository"),
        ("rm -rf .git", "is in none"),
    ],
)
def test_a_checkout_that_cannot_take_the_run_is_left_as_it_was(repo, trouble, said):
    repo.run(IN_THE_CHECKOUT.replace("mark edit", "git commit -qm Run --allow-empty")).exits(1)
    other = elsewhere(repo)
    other.shell(trouble).exits(0)
    before = snapshot(other)
    assert said in other.sandrun("import", export(repo)).exits(2).err
    assert snapshot(other) == before


@pytest.mark.slow
def test_a_step_that_fails_midway_is_undone(repo):
    flow = IN_A_WORKTREE.replace(
        "nodes:\n  work", "nodes:\n  own: {run: git switch -qc mine; date >> doomed.txt}\n  work"
    )
    run_id = repo.run(flow).exits(1).json["run_id"]
    other = elsewhere(repo)
    (blocked := other.home / "worktrees" / run_id / worktree_folders(repo)[0].name).mkdir(parents=True)
    assert "in the way" in other.sandrun("import", export(repo)).exits(2).err
    assert (status(other), branches(other), other.run_folders) == ("", ["main"], [])
    blocked.rmdir()
    other.sandrun("import", export(repo)).exits(0)


@pytest.mark.slow
def test_a_clone_that_has_moved_on_keeps_its_commits_and_a_shallow_one_is_told_to_fetch(repo):
    repo.run(IN_A_WORKTREE).exits(1)
    archive = export(repo)
    repo.shell("echo later > later.txt; git add later.txt; git commit -qm Later; git push -q origin main").exits(0)
    other = elsewhere(repo, "--depth=1")
    assert "git fetch --unshallow" in other.sandrun("import", archive).exits(2).err
    other.git("fetch", "--quiet", "--unshallow")
    other.sandrun("import", archive).exits(0)
    finish(other)
    assert other.shell("cat later.txt new.txt").out == "later\nnew\n"


def test_an_archive_in_the_checkout_is_no_change_and_a_workflow_outside_it_must_be_named(repo):
    (flow := repo.side / "outside.yaml").write_text(IN_THE_CHECKOUT)
    repo.sandrun("run", flow).exits(1)
    other = elsewhere(repo)
    shutil.copy(export(repo), other.dir)
    assert "--workflow" in other.sandrun("import", "run.zip").exits(2).err
    other.sandrun("import", "run.zip", "--workflow", flow).exits(0)
    assert "was changed" not in finish(other).err


@pytest.mark.slow
@pytest.mark.usefixtures("bubblewrap")
def test_a_sandboxed_worktree_moves_with_its_session(repo):
    program = """#!/usr/bin/env python3
import json, os, re, sys
file = os.path.expanduser("~/.claude/projects/%s/abc.jsonl" % re.sub("[^a-zA-Z0-9]", "-", os.getcwd()))
text = open(file).read() if "--resume=abc" in sys.argv else "remembered"
os.makedirs(os.path.dirname(file), exist_ok=True)
open(file, "w").write(text)
open("made.txt", "a").write("x")
print(json.dumps({"type": "system", "subtype": "init", "session_id": "abc"}))
print(json.dumps({"type": "result", "result": text, "session_id": "abc"}))
"""
    (repo.bin / "claude").write_text(program.replace("/usr/bin/env python3", "/usr/bin/python3"))
    repo.run("sandbox: bubblewrap\nworktree: {merge: true}" + SESSIONS).exits(1)
    other = move(repo)
    (worktree_folders(other)[0] / "go").touch()
    assert other.resume().exits(0).nodes["build"]["output"] == "remembered"
    assert (other.dir / "made.txt").read_text() == "xx"


@pytest.mark.slow
@pytest.mark.usefixtures("bubblewrap")
def test_a_sandboxed_worktree_is_imported_with_no_sandbox_unless_a_filter_could_run_its_files(repo):
    repo.run("sandbox: bubblewrap\nworktree: true\nnodes: {edit: {run: echo new > new.txt; false}}").exits(1)
    archive, other = export(repo), elsewhere(repo)
    for program in ("bwrap", "podman", "docker"):
        other.program(program, "echo 'not on this machine' >&2; exit 1")
    other.git("config", "filter.mine.smudge", "./tools/smudge")
    assert "not on this machine" in other.sandrun("import", archive).exits(2).err
    other.git("config", "--remove-section", "filter.mine")
    other.sandrun("import", archive).exits(0)
    assert (worktree_folders(other)[0] / "new.txt").read_text() == "new\n"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git-lfs"), reason="git-lfs is not installed")
def test_the_lfs_objects_of_its_commits_move_and_no_others(repo):
    repo.shell("git lfs install; git lfs track '*.bin'; echo old > old.bin").exits(0)
    repo.commit()
    repo.git("push", "--quiet", "origin", "main")
    flow = """
    nodes:
      merged: {worktree: {merge: true}, run: echo one > one.bin}
      kept:
        worktree: {merge: true}
        nodes:
          edit: {run: echo two > two.bin; git add two.bin; git commit -qm Two; echo three > three.bin}
          test: {run: switch go}
    """
    repo.run(flow).exits(1)
    archive = export(repo)
    with zipfile.ZipFile(archive) as zipped:
        carried = sorted(zipped.read(name) for name in zipped.namelist() if name.startswith("lfs/"))
    assert carried == [b"one\n", b"two\n"]
    other = move(repo)
    assert "was changed" not in finish(other).err
    other.git("push", "--quiet")
    assert other.shell("cat old.bin one.bin two.bin three.bin").exits(0).out == "old\none\ntwo\nthree\n"


@pytest.mark.slow
def test_a_released_record_moves_with_its_worktrees(project, kept_worktree):  # noqa: F811
    publish(project)
    finish(other := move(project))
    assert (other.marks, other.git("show", "main:draft.txt")) == (["check"], "draft\n")


def test_an_export_replaces_an_earlier_one_or_an_empty_file_and_no_other(project):
    project.run({"nodes": {"a": {"value": 1}}}).exits(0)
    assert "is no export" in project.sandrun("export", "last", "-o", "flow.yaml").exits(2).err
    assert (project.dir / "flow.yaml").read_text().startswith("nodes:")
    archive = project.write("run.zip", "")
    for _ in range(2):
        project.sandrun("export", "last", "-o", archive).exits(0)
        assert archive.read_bytes().startswith(b"PK")


@pytest.mark.slow
def test_a_run_between_two_attempts_of_retry_is_neither_exported_nor_replaced(project):
    project.run({"nodes": {"a": {"run": "false"}}}).exits(1)
    archive = export(project)
    harness = project.start("sandrun", "retry", "flow.yaml", "--resume", "--backoff", "1h")
    next(line for line in harness.stderr if b"waiting" in line)
    for command in (["export", "last", "-o", archive], ["import", archive]):
        assert "about to make another attempt" in project.sandrun(*command).exits(2).err
    project.sandrun("stop", "last").exits(0)
    export(project)


@pytest.mark.slow
def test_a_run_that_merged_two_branches_into_each_other_can_be_imported(repo):
    repo.git("branch", "develop")
    nodes = {
        "there": {"run": "touch a", "worktree": {"branch": "feature", "merge": "develop"}},
        "back": {"run": "touch b", "worktree": {"branch": "develop", "merge": "feature"}},
    }
    repo.run({"nodes": nodes}).exits(0)
    archive = export(repo)
    repo.sandrun("clean", "--keep", "0").exits(0)
    repo.sandrun("import", archive).exits(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "named"),
    [
        ("echo $MY_TOKEN > made.cfg; git add made.cfg", "made.cfg"),
        ("echo $MY_TOKEN >> tracked.txt", "tracked.txt"),
        ('echo $MY_TOKEN > "$SANDRUN_ARTIFACTS/notes"', "notes"),
        ('touch "data?token=$MY_TOKEN"', "data?token="),
        ('ln -s "$MY_TOKEN" link', "link"),
        ('mkdir "$SANDRUN_ARTIFACTS/for-$MY_TOKEN"', "for-"),
        ('touch "$MY_TOKEN"; git add .; git commit -qm a', "the commit"),
        ("git commit --allow-empty -qm a -m 'diff --git a b' -m $MY_TOKEN", "the commit"),
        (
            "git switch -qc side; git commit --allow-empty -qm a; git switch -q -; git merge --no-ff --no-commit side;"
            "echo $MY_TOKEN > a; git add a; git commit -qm merged",
            "the commit",
        ),
        ("echo $MY_TOKEN > a; git add a; git commit -qm a; git rm -q a; git commit -qm b", "the commit"),
        ("printf '\\0\\0\\n\\0%s' $MY_TOKEN > a; git add a; git commit -qm a", "the commit"),
        ("echo 'a -diff' > .gitattributes; echo $MY_TOKEN > a; git add .; git commit -qm a", "the commit"),
        pytest.param(
            "git lfs install --local; git lfs track a; echo $MY_TOKEN > a; git add .; git commit -qm a",
            "the LFS object",
            marks=pytest.mark.skipif(not shutil.which("git-lfs"), reason="git-lfs is not installed"),
        ),
    ],
)
def test_work_that_holds_a_known_secret_is_not_exported(repo, script, named):
    env = {"MY_TOKEN": "Hidden2abcdefgh"}
    repo.run({"nodes": {"work": {"run": script}}}, env=env).exits(0)
    said = repo.sandrun("export", "last", "-o", repo.side / "run.zip", env=env).exits(2).err
    assert "there is a secret in" in said and named in said and not (repo.side / "run.zip").exists()
    assert env["MY_TOKEN"] not in said


@pytest.mark.slow
@pytest.mark.parametrize("remedy", ["rm data*", "mv data* data.csv", "echo 'data*' > .gitignore", "ls | tee data*"])
def test_an_export_does_not_tell_the_secret_in_the_name_of_a_file_that_stays_behind(repo, remedy):
    env = {"MY_TOKEN": "Hidden2abcdefgh"}
    repo.run({"nodes": {"fetch": {"run": 'echo rows > "data?token=$MY_TOKEN"; false'}}}, env=env).exits(1)
    repo.shell(remedy).exits(0)
    repo.sandrun("export", "last", "-o", repo.side / "run.zip", env=env).exits(0)
    with zipfile.ZipFile(repo.side / "run.zip") as archive:
        assert [name for name in archive.namelist() if b"Hidden2" in name.encode() + archive.read(name)] == []
    elsewhere(repo).sandrun("import", repo.side / "run.zip").exits(0)


@pytest.mark.slow
def test_a_new_file_with_a_secret_stays_behind_unless_it_is_an_agents_work(repo):
    env = {"MY_TOKEN": "Hidden2abcdefgh"}
    export = ("export", "last", "-o", repo.side / "run.zip")
    repo.run({"nodes": {"login": {"run": "echo $MY_TOKEN > login.cfg"}}}, env=env).exits(0)
    assert "may hold logins or your own data: login.cfg" in repo.sandrun(*export, env=env).exits(0).err
    repo.run(workflow({"work": agent("echo $MY_TOKEN > made.cfg")}), env=env).exits(0)
    assert "made.cfg" in repo.sandrun(*export, env=env).exits(2).err


@pytest.mark.parametrize("command", ["export", "import"])
def test_what_a_failing_git_said_is_shown_once(repo, command):
    repo.run("nodes: {work: {run: echo new > new.txt; false}}").exits(1)
    archive = export(repo)
    other = elsewhere(repo)
    repo.program("git", "echo the-disk-is-unwell >&2; exit 77")
    if command == "export":
        ran = repo.sandrun("export", "last", "-o", repo.side / "again.zip")
    else:
        ran = other.sandrun("import", archive)
    assert ran.exits(2).err.count("the-disk-is-unwell") == 1

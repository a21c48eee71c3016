"""Run folders written by released versions. Never regenerate one: a later release must open them as they are."""

import json
import os
import shutil
import zlib
from pathlib import Path

import pytest

from sandrun.events import FORMAT
from tests.support.agents import fake_claude
from tests.support.moving import elsewhere, export, move, publish
from tests.support.project import FIXTURES

RECORDS = FIXTURES / "records"


def install(project, fixture, recorded_root, root):
    """Moves the recorded run to this test's folder, and returns its id."""
    shutil.copytree(RECORDS / fixture / "runs", project.home / "runs")
    shutil.copy(RECORDS / fixture / "flow.yaml", project.dir)
    (folder,) = project.run_folders
    journal = folder / "events.jsonl"
    journal.write_text(journal.read_text().replace(f'"{recorded_root}', f'"{root}'))
    return folder.name


@pytest.fixture
def run_id(project):
    project.write("made.txt", "edited\n")
    return install(project, "format-1", "/project", project.dir)


@pytest.fixture
def kept_worktree(project):
    """A run with two merged worktrees, one on a named branch, an act, and one that failed with uncommitted work."""
    run_id = install(project, "format-1-worktrees", "/project", project.root)
    folder, commits = (
        project.home / "worktrees" / run_id / "kept",
        RECORDS / "format-1-worktrees/repository.fast-export",
    )
    project.shell(f"git init -qb main; git fast-import --quiet < {commits}; git reset -q --hard").exits(0)
    project.git("worktree", "add", "--quiet", folder, f"sandrun/{run_id}/kept")
    (folder / "draft.txt").write_text("draft\n")
    project.env["API_TOKEN"] = "dummy2Pw72hd9Xe"
    return folder


@pytest.mark.slow
def test_format_1_with_worktrees_opens_whole_and_resumes_with_its_work(project, kept_worktree):
    shown = project.sandrun("show", "last", "--json").exits(0).json["worktrees"]
    assert [(each["merged"], each["path"]) for each in shown if each["node"] == "kept"] == [(False, str(kept_worktree))]
    assert sorted(each["node"] for each in shown) == ["kept", "merged[0]", "merged[1]", "named"]
    project.resume().exits(1)
    project.flip("go")
    project.resume().exits(0)
    # The record does not say which files its test saw, so that runs once more before the merge.
    assert (project.marks, project.git("show", "main:draft.txt")) == (["check"], "draft\n")


def test_a_check_in_an_old_record_runs_again_after_a_later_change(project, kept_worktree):
    project.resume().exits(1)
    (kept_worktree / "draft.txt").write_text("spoilt\n")
    project.flip("go")
    project.take_marks()
    assert (project.resume().exits(1).error["node"], project.marks) == ("check", ["check"])


def test_format_1_opens_whole(project, run_id):
    (listed,) = project.sandrun("runs", "--json").exits(0).json
    assert (listed["run_id"], listed["status"], listed["attempts"], listed["failed_node"]) == (
        run_id,
        "failed",
        2,
        "gate",
    )

    shown = project.sandrun("show", run_id, "--json").exits(0)
    assert shown.json["usage"] == {"input_tokens": 120, "output_tokens": 30, "usd": 0.01}
    assert shown.nodes["ask"]["given"]["prompt"] == "Plan for bees with ***[secret:inputs.key]."
    assert (shown.nodes["ask"]["session_id"], shown.nodes["ask"]["reused"]) == ("session-1", True)
    assert (shown.nodes["each"]["output"], shown.nodes["soft"]["handled"]) == (["a", "b"], "branch")
    assert (shown.statuses["skipped"], list(shown.nodes["step"]["runs"])) == ("skipped", ["step#1", "step#2"])
    assert shown.nodes["large"]["output"] == "x" * 70_000

    assert "not yet" in project.sandrun("show", run_id, "--attempt", "1").exits(0).out
    assert project.sandrun("logs", run_id, "gate").exits(0).out == "==> gate stderr <==\nnot yet\n"
    assert project.sandrun("stats", "flow.yaml", "--json").exits(0).nodes["gate"]["failures"] == 2


def test_format_1_resumes_without_repeating_its_work(project, run_id):
    project.flip("go")
    ran = project.sandrun("resume", run_id, "--json", "-i", "key=a-newer-key").exits(0)
    assert [name for name, node in ran.nodes.items() if not node["reused"]] == ["skipped", "gate", "tidy"]
    assert ran.output == "Used ***[secret:inputs.key]."


def test_a_newer_format_is_refused_by_name(project, run_id):
    journal = project.run_folders[0] / "events.jsonl"
    journal.write_text(journal.read_text().replace('"format":1', '"format":999', 1))
    assert "record format 999; upgrade sandrun" in project.sandrun("show", run_id).exits(2).err


def restore(project, fixture):
    """Puts the run, its repository and its worktrees back as they were when the attempt ended."""
    run_id = install(project, fixture, "/project", project.root)
    restore_repository(project, fixture)
    listed = json.loads((RECORDS / fixture / "files.json").read_text())
    files = {project.root / name: about for name, about in listed.items()}
    opened = [event["worktree"] for event in project.events() if event["type"] == "worktree_opened"]
    for folder, branch in {(each["folder"], each["branch"]) for each in opened}:
        if Path(folder, ".gitignore") in files:
            project.git("worktree", "add", "--quiet", folder, branch)
    for tree in (file.parent for file in files if file.name == ".gitignore"):
        project.shell("git ls-files -z | xargs -0 rm", cwd=tree).exits(0)
    for file, about in files.items():
        file.parent.mkdir(exist_ok=True)
        file.write_text(about["text"])
        os.utime(file, ns=(about["mtime_ns"],) * 2)
    return run_id


def restore_repository(project, fixture):
    """With a `claude` that runs the lines of its prompt which begin with `$`."""
    commits = RECORDS / fixture / "repository.fast-export"
    project.shell(f"git init -qb main; git fast-import --quiet < {commits}; git reset -q --hard").exits(0)
    for file in (RECORDS / fixture).glob("*.yaml"):
        shutil.copy(file, project.dir)
    project.env["API_TOKEN"] = "dummy2Pw72hd9Xe"
    script = """
        failed = any(os.system(line[2:]) for line in prompt.split("\\n") if line.startswith("$ "))
        fail("No.") if failed else answer("Done.")
    """
    fake_claude(project, script)


def finish(project, *flags):
    """Returns the marks of what ran."""
    project.flip("go")
    for question in ("open", "open_recovery") if "open_recovery" in (project.dir / "flow.yaml").read_text() else ():
        project.sandrun("answer", "last", "approve", "--node", question).exits(0)
    ran = project.resume(*flags).exits(0)
    assert "--accept-changes" in flags or "was changed" not in ran.err
    return sorted(project.take_marks())


LEFT_TO_DO = {
    "0.2-failed": ["last"],
    "0.3-failed": ["last"],
    "0.3-killed": ["cut_off", "gate"],
    "0.3-waiting": ["post"],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fixture", "status", "usd", "node"),
    [
        ("0.2-failed", "failed", 1.5, "plan"),
        ("0.3-failed", "failed", 2.75, "used/inner"),
        ("0.3-killed", "crashed", 0.5, "draft"),
        ("0.3-waiting", "waiting", 0.25, "edit"),
    ],
)
def test_a_released_record_opens_whole(project, fixture, status, usd, node):
    run_id = restore(project, fixture)
    (listed,) = project.sandrun("runs", "--json").exits(0).json
    shown = project.sandrun("show", "last", "--json").exits(0)
    assert (listed["status"], shown.json["status"], shown.json["usage"]["usd"]) == (status, status, usd)
    assert (shown.statuses[node], shown.nodes[node]["output"]) == ("succeeded", "Done.")
    assert run_id in project.sandrun("show", "last").exits(0).out
    assert "tracked.txt" in project.sandrun("show", "last", "edit").exits(0).out
    assert "Done." in project.sandrun("logs", "last", node).exits(0).out
    assert node in project.sandrun("stats", "flow.yaml", "--json").exits(0).nodes
    project.sandrun("report", "last", "-o", report := project.side / "report.html").exits(0)
    assert "tracked.txt" in report.read_text()


@pytest.mark.parametrize(("edit", "again"), [("true", []), ("echo mine >> tracked.txt", ["deploy"])])
def test_a_command_that_ends_a_merging_worktree_runs_again_only_on_other_files(project, edit, again):
    restore(project, "0.3-merging")
    project.resume().exits(1)
    (folder,) = project.home.glob("worktrees/*/kept")
    project.shell(edit, cwd=folder).exits(0)
    project.flip("go")
    project.resume().exits(0)
    assert project.marks == again


def test_a_file_that_changed_back_is_no_change(project):
    restore(project, "0.3-failed")
    assert "passing.txt" in project.sandrun("show", "last", "make").exits(0).out
    assert "passing.txt" not in project.sandrun("show", "last", "passing").exits(0).out


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--model", "other"]])
@pytest.mark.parametrize("fixture", LEFT_TO_DO)
def test_a_released_record_resumes_with_its_work(project, fixture, flags):
    restore(project, fixture)
    assert finish(project, *flags) == LEFT_TO_DO[fixture]


@pytest.mark.slow
@pytest.mark.parametrize("fixture", ["0.2-failed", "0.3-failed"])
def test_its_work_outlasts_further_attempts_other_agents_and_a_new_check(project, fixture):
    restore(project, fixture)
    project.resume("--model", "second").exits(1)
    project.resume("--agent", "claude", "--model", "third").exits(1)
    project.edit("\nnodes:", "\ncheck: mark check\nnodes:")
    assert finish(project) == ["check", "last"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fixture", "change", "named"),
    [
        ("0.2-failed", "echo mine >> new.txt", "new.txt"),
        ("0.3-failed", "echo mine >> new.txt", "new.txt"),
        ("0.3-failed", "echo mine > other.txt; rm notes.txt", "notes.txt, other.txt"),
        ("0.3-failed", "echo PASSWORD=another > .env; echo more >> login.txt", ".env, login.txt"),
        ("0.3-failed", "echo mine >> item-a.txt; git commit -qm Mine item-a.txt", "item-a.txt"),
        ("0.3-failed", "cd $SANDRUN_HOME/worktrees/*/kept; chmod +x draft.txt", "draft.txt"),
    ],
)
def test_it_asks_if_its_tree_has_changed_and_takes_either_answer(project, fixture, change, named):
    restore(project, fixture)
    project.shell(change).exits(0)
    said = project.resume().exits(2).err
    assert f"since the last attempt: {named}\n" in said
    again = said.partition("To run again from there:")[2].split("\n")[0].split()[1:]
    project.sandrun(*again, "--dry-run").exits(0)
    assert finish(project, "--accept-changes") == ["last"]


@pytest.mark.slow
def test_committing_its_files_as_they_are_is_no_change(project):
    restore(project, "0.3-failed")
    project.shell("git add new.txt; git commit -qam Mine").exits(0)
    assert finish(project) == ["last"]


@pytest.mark.slow
@pytest.mark.parametrize("fixture", ["0.2-failed", "0.3-failed"])
def test_an_edited_prompt_in_it_runs_again(project, fixture):
    restore(project, fixture)
    project.edit("mark review", "mark second review")
    project.edit("  post: {run: mark post, idempotent: false}\n", "")
    project.resume("--model", "other").exits(1)
    assert "second review a" in project.marks and "edit" not in project.marks


def test_echo_and_a_real_agent_do_not_stand_for_each_other_in_it(project):
    restore(project, "0.2-failed")
    assert "idempotent" in project.resume("--agent", "echo").exits(2).err
    assert not project.resume("--agent", "echo", "--force").exits(1).nodes["edit"]["reused"]


def test_an_answer_that_was_left_for_it_holds_only_for_the_same_files(project):
    restore(project, "0.3-waiting")
    project.write("new.txt", "mine\n")
    asked = project.resume("--accept-changes").exits(3)
    assert [asked.statuses[each] for each in ("answered", "answered_recovery")] == ["waiting", "waiting"]
    assert "edit" not in project.marks


def test_a_file_whose_secret_only_the_earlier_release_knew_is_not_stored(project):
    restore(project, "0.3-failed")
    project.resume(env={"API_TOKEN": "dummyAnother0ne"}).exits(1)
    stored = [zlib.decompress(each.read_bytes()) for each in project.run_folders[0].glob("snapshots/??/*")]
    assert [each for each in stored if b"my notes" in each]
    assert not [each for each in stored if b"dummy" in each]


def test_a_record_says_that_it_is_newer_once_an_attempt_has_added_to_it(project):
    restore(project, "0.2-failed")
    project.resume("--dry-run").exits(0)
    assert project.events()[0]["format"] == 1
    project.resume().exits(1)
    assert project.events()[0]["format"] == FORMAT


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--model", "other"]])
def test_a_released_export_imports_and_resumes_with_its_work(project, flags):
    restore_repository(project, "0.3-failed")
    project.git("reset", "--quiet", "--hard", project.git("rev-list", "--max-parents=0", "HEAD").strip())
    project.shell("git branch | grep -v main | xargs git branch -D").exits(0)
    project.sandrun("import", RECORDS / "0.3-failed/export.zip").exits(0)
    project.write(".env", "PASSWORD=mine\n")
    assert finish(project, *flags) == ["last"]
    assert project.shell("cat tracked.txt draft.txt notes.txt").out == "original\nedit\ndraft\nmy notes\n"


@pytest.mark.slow
@pytest.mark.parametrize("fixture", LEFT_TO_DO)
def test_a_released_record_moves_and_resumes_with_its_work(project, fixture):
    restore(project, fixture)
    publish(project)
    other = move(project)
    for file in (RECORDS / fixture).glob("*.yaml"):
        shutil.copy(file, other.dir)
    assert finish(other) == LEFT_TO_DO[fixture]


@pytest.mark.slow
def test_a_released_record_is_replaced_by_its_later_state_from_elsewhere(project):
    restore(project, "0.3-failed")
    publish(project)
    other = elsewhere(project)
    shutil.copy(project.dir / "used.yaml", other.dir)
    other.sandrun("import", export(project)).exits(0)
    other.write("new.txt", "mine\n")
    other.resume("--accept-changes").exits(1)
    project.sandrun("import", export(other)).exits(0)
    assert finish(project) == ["last"]
    assert project.shell("cat new.txt .env").out == "mine\nPASSWORD=dummyHidden1\n"

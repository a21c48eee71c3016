"""Run folders written by released versions. Never regenerate one: a later release must open them as they are."""

import shutil

import pytest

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


def test_format_1_with_worktrees_opens_whole_and_resumes_with_its_work(project, kept_worktree):
    shown = project.sandrun("show", "last", "--json").exits(0).json["worktrees"]
    assert [(each["merged"], each["path"]) for each in shown if each["node"] == "kept"] == [(False, str(kept_worktree))]
    assert sorted(each["node"] for each in shown) == ["kept", "merged[0]", "merged[1]", "named"]
    project.resume().exits(1)
    project.flip("go")
    project.resume().exits(0)
    assert (project.marks, project.git("show", "main:draft.txt")) == ([], "draft\n")


def test_a_command_in_an_old_record_is_asked_about_after_a_later_change(project, kept_worktree):
    project.resume().exits(1)
    (kept_worktree / "draft.txt").write_text("spoilt\n")
    project.flip("go")
    assert "--from check" in project.resume().exits(2).err
    assert (project.resume("--from", "check").exits(1).error["node"], project.marks) == ("check", ["check"])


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

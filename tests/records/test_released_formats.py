"""Run folders written by released versions. Never regenerate one: a later release must open them as they are."""

import shutil

import pytest

from tests.support.project import FIXTURES

FORMAT_1 = FIXTURES / "records" / "format-1"


@pytest.fixture
def run_id(project):
    """The recorded run, moved from /project to this test's folder."""
    shutil.copytree(FORMAT_1 / "runs", project.home / "runs")
    shutil.copy(FORMAT_1 / "flow.yaml", project.dir)
    (folder,) = project.run_folders
    journal = folder / "events.jsonl"
    journal.write_text(journal.read_text().replace('"/project', f'"{project.dir}'))
    project.write("made.txt", "edited\n")
    return folder.name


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

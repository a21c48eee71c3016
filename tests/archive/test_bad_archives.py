"""An archive that is damaged, too large or reaches outside is refused, and changes nothing."""

import json
import stat
import struct
import zipfile
from functools import reduce
from operator import getitem

import pytest

from sandrun.archive.manifest import link_stays_inside
from sandrun.resume.relocation import Relocation
from tests.records.test_released_formats import RECORDS, restore_repository
from tests.support.moving import elsewhere, export, publish, snapshot
from tests.support.project import Project

FLOW = """
nodes:
  landed: {worktree: {merge: true}, run: echo x > landed.txt, expect: {changes: true}}
  work:
    worktree: true
    nodes:
      commit: {run: ln -s "$SIDE" out; git add out; git commit -qm Link; echo new > new.txt}
      test: {run: echo no; false}
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A good archive, and a clone that could take it."""
    repo = Project(tmp_path_factory.mktemp("archives"))
    repo.init_git()
    publish(repo)
    repo.run(FLOW).exits(1)
    yield export(repo), elsewhere(repo)
    repo.close()


def altered(archive, target, more=(), change=lambda name, data: data):
    with zipfile.ZipFile(archive) as good, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as bad:
        for member in good.infolist():
            bad.writestr(member, change(member.filename, good.read(member)))
        for name, kind, data in more:
            member = zipfile.ZipInfo(name)
            member.external_attr, member.compress_type = kind << 16, zipfile.ZIP_DEFLATED
            bad.writestr(member, data)
    return target


def refusal(other, archive):
    before = snapshot(other)
    said = other.sandrun("import", archive).exits(2).err
    assert snapshot(other) == before
    return said


FILE, LINK = stat.S_IFREG, stat.S_IFLNK


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "said"),
    [
        ([("artifacts/../../escaped", FILE, "x")], "leaves its folder"),
        ([("artifacts/%2e%2e/%2e%2e/escaped", FILE, "x")], "leaves its folder"),
        ([("trees/0/sub/.GIT/config", FILE, "x")], "reaches into .git"),
        ([("trees/0/link", LINK, "../beside")], "the link"),
        ([("trees/0/link", LINK, ".git")], "the link"),
        ([("record/attempt-1/link", LINK, "x")], "the link"),
        ([("artifacts/a", LINK, "b"), ("artifacts/a/x", FILE, "x")], "through a link"),
        ([("trees/0/out/escaped", FILE, "x")], "through a link"),
        ([("record/git/a.step", FILE, "[]")], "no part of a run"),
        ([("record/attempt-2/001-a/given.json", FILE, "{}")], "an attempt that its record lacks"),
        ([("lfs/" + "1" * 64, FILE, "x")], "LFS objects is damaged"),
        ([("lfs/" + "1" * 64, LINK, "x")], "the link"),
        ([("lfs/other", FILE, "x")], "no part of a run"),
        ([("record/snapshots/info/alternates", FILE, "/")], "no part of a run"),
        ([("artifacts/pipe", stat.S_IFIFO, "")], "no regular file"),
    ],
)
def test_a_member_that_is_not_the_runs_to_write(exported, tmp_path, more, said):
    archive, other = exported
    assert said in refusal(other, altered(archive, tmp_path / "bad.zip", more))
    assert not (other.side / "escaped").exists()


@pytest.mark.parametrize(
    ("event", "keys", "value"),
    [
        ("run_created", ["directory"], "{side}"),
        ("run_created", ["run_id"], "../other"),
        ("node_finished", ["stdout", "file"], "../../../side/run.zip"),
        ("node_finished", ["folder"], "{side}"),
        ("node_finished", ["tree"], "{side}"),
        ("worktree_opened", ["worktree", "folder"], "{side}"),
        ("worktree_opened", ["worktree", "repository"], "{side}"),
        ("worktree_opened", ["worktree", "copies"], ["../beside"]),
        ("worktree_opened", ["worktree", "branch"], "--force"),
        ("snapshot_taken", ["snapshot", "repository"], "{side}"),
        ("snapshot_taken", ["snapshot", "id"], "--output=x"),
        ("snapshot_taken", ["snapshot", "commit"], "--output=x"),
        ("snapshot_taken", ["own_files"], ["../beside"]),
        ("node_finished", ["snapshot", "branch"], "--force"),
        ("node_finished", ["changes", 0, "path"], "../beside"),
        ("node_finished", ["changes", 0, "after"], "100644:--output=x"),
        ("tree_entered", ["snapshot", "id"], "--output=x"),
        ("worktree_committed", ["commits"], ["--output=x"]),
        ("branches_left", ["tips"], {"main": "--output=x"}),
    ],
)
def test_a_record_that_names_what_is_not_the_runs(exported, tmp_path, event, keys, value):
    archive, other = exported
    value = value.format(side=other.side) if isinstance(value, str) else value
    assert "not the run's to use" in refusal(other, with_field(archive, tmp_path, event, keys, value))


@pytest.mark.parametrize(
    ("keys", "value", "said"),
    [
        (["tree", "dirty"], {"../beside": [None, None]}, "not the run's to use"),
        (["tree", "commit"], "--output=x", "not the run's to use"),
        (["tips"], {"--force": "1" * 40}, "not the run's to use"),
        (["dirty_file"], {"file": "../../beside", "size": 2, "form": "json"}, "not the run's to use"),
        (["dirty_file"], {"file": "attempt-1/none", "size": 2, "form": "json"}, "attempt-1/none"),
        (["tree", "dirty"], {"a": 1}, "is damaged"),
    ],
)
def test_a_note_of_format_1_that_names_what_is_not_the_runs(project, keys, value, said):
    restore_repository(project, "0.3-failed")
    bad = with_field(RECORDS / "0.3-failed/export.zip", project.side, "tree_left", keys, value)
    assert said in project.sandrun("import", bad).exits(2).err
    assert not project.home.exists()


def with_field(archive, folder, event, keys, value):
    def change(name, data):
        if name != "record/events.jsonl":
            return data
        events = list(map(json.loads, data.splitlines()))
        fields = next(each for each in events[::-1] if each["type"] == event and (each[keys[0]] or not keys[1:]))
        reduce(getitem, keys[:-1], fields)[keys[-1]] = value
        return "".join(json.dumps(each) + "\n" for each in events)

    return altered(archive, folder / "bad.zip", change=change)


def test_a_record_that_leads_through_a_committed_link_is_taken_out_again(exported, tmp_path):
    other = elsewhere(exported[1], name="a third")
    bad = with_field(exported[0], tmp_path, "node_finished", ["changes", 0, "path"], "out/marks")
    assert "not the run's to use" in other.sandrun("import", bad).exits(2).err
    assert (other.run_folders, other.git("branch", "--format=%(refname:short)")) == ([], "main\n")
    other.sandrun("import", exported[0]).exits(0)


@pytest.mark.parametrize(
    "listed",
    [
        {"files": {"../beside": None}},
        {"files": {".git/config": "100644:" + "1" * 40}},
        {"files": {"a": "040000:" + "1" * 40}},
        {"unread": ["/etc/passwd"]},
        {"worktree": ".."},
        {"commit": "--empty"},
        {"commit": "1" * 40},
    ],
)
def test_a_snapshot_that_lists_what_is_not_the_runs(exported, tmp_path, listed):
    def change(name, data):
        if name != "manifest.json":
            return data
        manifest = json.loads(data)
        manifest["snapshots"][0] |= listed
        return json.dumps(manifest)

    assert "the archive is refused" in refusal(exported[1], altered(exported[0], tmp_path / "bad.zip", change=change))


@pytest.mark.parametrize("part", ["manifest.json", "record/events.jsonl", "commits.bundle"])
def test_a_damaged_part(exported, tmp_path, part):
    archive, other = exported
    bad = altered(archive, tmp_path / "bad.zip", change=lambda name, data: data[:-30] + b"\n" if name == part else data)
    assert "the archive is refused" in refusal(other, bad)


def test_a_file_that_is_cut_short_or_has_a_wrong_byte(exported, tmp_path):
    archive, other = exported
    data = archive.read_bytes()
    for damaged in (b"", data[: len(data) // 2], data.replace(b"PACK", b"PICK")):
        (tmp_path / "bad.zip").write_bytes(damaged)
        assert "it is damaged" in refusal(other, tmp_path / "bad.zip")


@pytest.mark.parametrize(("claimed", "said"), [(0xFFFFFFF0, "unpacks to more than 4096 MiB"), (10, "it is damaged")])
def test_a_size_past_the_limit_or_far_below_the_truth(exported, tmp_path, claimed, said):
    archive, other = exported
    bad = altered(archive, tmp_path / "bad.zip", [("artifacts/zeros", FILE, bytes(2**20))])
    data = bytearray(bad.read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, claimed)
    bad.write_bytes(data)
    assert said in refusal(other, bad)


@pytest.mark.parametrize(
    ("target", "stays"),
    [("c", True), ("../c", True), ("./c/d", True), ("../../c", False), ("c/../..", False), ("/c", False), ("", False)],
)
def test_which_links_stay_inside(target, stays):
    assert link_stays_inside("a/b", target) == stays


@pytest.mark.parametrize("size", range(1, 12))
def test_paths_are_moved_wherever_a_chunk_ends(size):
    text = b"/old /old/x /older x/old\n/old/store/y\\n/old"
    chunks = (text[at : at + size] for at in range(0, len(text), size))
    moved = b"".join(Relocation({"/old": "/a/new", "/old/store": "/s"}).of_chunks(chunks))
    assert moved == b"/a/new /a/new/x /older x/old\n/s/y\\n/a/new"

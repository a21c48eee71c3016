"""What keeps a look at a large tree cheap misses no change."""

import os
import subprocess
from zipfile import ZipFile

import pytest

from sandrun.engine.resuming.history import History
from sandrun.records.store import RunFolder
from tests.support.agents import fake_claude
from tests.support.moving import elsewhere, export, publish
from tests.support.project import wait_for

TOUCHING = "nodes: {a: {run: touch data.bin, expect: {changes: true}}}"
CHECKED = "nodes: {check: {run: mark check}, ship: {run: switch up}}"


@pytest.fixture
def data(repo):
    """More untracked files than a look reads."""
    return [repo.write(f"data/{number:03}", "old") for number in range(600)]


def last_event(repo, kind):
    return [event for event in repo.events() if event["type"] == kind][-1]


def unread(repo):
    history = History((folder := RunFolder(repo.run_folders[0])).path)
    folder.read(history.apply)
    return [path for path, (_, content) in history.left[str(repo.dir)].tree.dirty.items() if "-" in content]


def test_a_resume_sees_a_change_to_a_file_that_was_never_read_and_no_other(repo, data):
    repo.run(CHECKED).exits(1)
    names = unread(repo)
    assert 0 < len(names) < 600
    for file in data:
        if f"data/{file.name}" not in names:
            file.unlink()  # Now all the rest could be read.
    repo.resume().exits(1)
    repo.resume().exits(1)
    assert (repo.take_marks(), unread(repo)) == (["check"] * 2, names)
    times = (file := repo.dir / names[0]).stat()
    file.write_text("new")
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert names[0] in repo.resume().exits(1).err and repo.marks == ["check"]


def test_a_node_that_edits_one_has_changed_the_tree(repo, data):
    workflow = """
        nodes:
          look: {run: cat data/*, expect: {changes: false}}
          edit: {run: 'for file in data/*; do printf new > $file; done', expect: {changes: true}}
    """
    repo.run(workflow).exits(0)
    assert len(last_event(repo, "node_finished")["changes"]) == 600


EDITS = {
    "appended": ("echo more >> data/001", ["data/001"]),
    "same-size-and-time": ("cp -p data/002 ../was; printf new > data/002; touch -r ../was data/002", ["data/002"]),
    "replaced": ("printf new > ../new; mv ../new data/003", ["data/003"]),
    "made-executable": ("chmod +x data/004", ["data/004"]),
    "deleted": ("rm data/005", ["data/005"]),
    "through-an-old-link": ("printf new > ../link", ["data/000"]),
    "folder-swapped": ("mv a ../a; mkdir -p a/b; printf new > a/b/deep", ["a/b/deep"]),
    "in-the-new-folder": ("printf newer > a/b/deep", ["a/b/deep"]),
    "made-anew-under-a-shell": ("rm -r held; mkdir held; printf new > held/file", ["held/file"]),
    "in-that-folder": ("printf newer > held/file", ["held/file"]),
    "after-too-many-events": ("cd data; seq 9000 | sed 's/.*/010 011/' | xargs touch; printf new > 006", ["data/006"]),
}


def test_each_edit_is_its_own_nodes_once_the_kernel_is_trusted_to_tell_of_writes(repo):
    for path in ("a/b/deep", "held/file", *(f"data/{number:03}" for number in range(450))):
        repo.write(path, "old")
    os.link(repo.dir / "data/000", repo.dir / "../link")
    nodes = {f"warm-up-{number}": {"run": "true"} for number in range(12)}
    for name, (script, _) in EDITS.items():
        nodes |= {
            f"before-{name}": {"run": "sleep 0.03"},
            f"just-before-{name}": {"run": "true"},
            name: {"run": script},
        }
    # The kernel does not tell of this one, and a verdict must see it all the same.
    nodes["unreported"] = {"run": "ln data/007 ../late; printf new > ../late", "expect": {"changes": True}}
    with subprocess.Popen("cat", cwd=repo.dir / "held", stdin=subprocess.PIPE):
        repo.run({"nodes": nodes}).exits(0)
    finished = (event for event in repo.events() if event["type"] == "node_finished" and event["changes"])
    changed = {event["path"]: [change["path"] for change in event["changes"]] for event in finished}
    assert changed == {name: paths for name, (_, paths) in EDITS.items()} | {"unreported": ["data/007"]}


def test_touching_an_unread_file_is_no_proof_of_a_change(repo):
    (repo.dir / "data.bin").write_bytes(bytes(9 * 2**20))
    assert "may only have touched data.bin" in repo.run(TOUCHING).exits(1).error["message"]
    repo.resume().exits(1)
    repo.edit("touch", "echo >>")
    repo.resume().exits(0)


@pytest.mark.parametrize("ending", ["true", "false"])
def test_an_export_leaves_out_unread_files_and_those_with_a_secret(repo, ending):
    (repo.dir / "data.bin").write_bytes(bytes(9 * 2**20))
    repo.write("login.txt", secret := "a-long-secret-value")
    repo.write("notes.txt", "harmless")
    repo.env["PLAIN"] = secret
    repo.run({"secrets": ["PLAIN"], "nodes": {"a": {"run": f"echo more >> tracked.txt; {ending}"}}})
    names = {name.rpartition("/")[2] for name in ZipFile(export(repo)).namelist()}
    assert names & {"data.bin", "login.txt", "notes.txt", "tracked.txt"} == {"notes.txt", "tracked.txt"}


@pytest.mark.slow
def test_the_journal_lists_the_dirty_files_once_and_a_cut_node_keeps_its_changes(repo, data):
    script = """
        if call_number < 4:
            open(f"made-{call_number}", "w").close()
        if call_number == 2:
            os.remove("data/000")
        time.sleep(100) if call_number == 3 else answer("Done.")
    """
    fake_claude(repo, script)
    nodes = {name: {"agent": "claude", "prompt": "Go", "expect": {"changes": True}} for name in "abc"}
    process = repo.start_run({"nodes": nodes})
    wait_for((repo.dir / "made-3").exists)
    process.kill()
    process.wait()
    sizes = [len(event["tree"]["dirty"]) for event in repo.events() if event["type"] == "tree_noted"]
    assert sizes[0] >= 600 and sizes[1:] == [1, 1]
    repo.resume().exits(0)
    assert [change["path"] for change in last_event(repo, "node_finished")["changes"]] == ["made-3"]


@pytest.mark.slow
def test_the_journal_does_not_grow_with_untouched_files_and_a_resume_still_knows_them(repo):
    for number in range(1500):
        repo.write(f"data/{number:04}", "old")
    repo.run("nodes: {check: {run: mark check, expect: {changes: false}}, ship: {run: switch up}}").exits(1)
    repo.resume().exits(1)
    (folder,) = repo.run_folders
    assert (folder / "events.jsonl").stat().st_size < 15_000 and repo.take_marks() == ["check"]
    (repo.dir / "data/1400").unlink()
    assert "data/1400" in repo.resume().exits(1).err and repo.take_marks() == ["check"]
    repo.resume().exits(1)
    assert repo.marks == []

    (listing,) = folder.glob("attempt-*/*/dirty.json")
    publish(repo)
    other = elsewhere(repo)
    listing.write_bytes((whole := listing.read_bytes()).replace(b"data/0001", b"../a/0001"))
    assert "not the run's to use" in other.sandrun("import", export(repo)).exits(2).err
    listing.write_bytes(whole)
    other.sandrun("import", export(repo)).exits(0)
    listing.write_bytes(whole[:-1])
    assert f"{listing} is shorter than the record says" in repo.resume().exits(2).err
    repo.sandrun("show", "last").exits(0)


@pytest.mark.slow
def test_stale_times_are_paid_for_once_and_the_users_index_is_left_alone(repo):
    repo.write(".git/info/attributes", "tracked.txt filter=slow\n")
    repo.git("config", "filter.slow.clean", "mark read; sleep 0.2; cat")
    os.utime(repo.dir / "tracked.txt", (1, 1))
    index = (repo.dir / ".git/index").read_bytes()
    nodes = {f"quiet-{number}": {"run": "true", "expect": {"changes": False}} for number in range(4)}
    repo.run({"nodes": nodes}).exits(0)
    assert len(repo.marks) == 2 and (repo.dir / ".git/index").read_bytes() == index
    nodes["stage"] = {"run": "echo new > new; git add new; git commit -qm New", "expect": {"changes": True}}
    nodes["after"] = {"run": "true", "expect": {"changes": False}}
    nodes["edit"] = {"run": "echo more >> tracked.txt", "expect": {"changes": True}}
    repo.run({"nodes": nodes}).exits(0)
    assert not [*repo.home.glob("runs/*/indexes-*")]


def test_a_verdict_takes_over_the_last_look_only_if_no_program_has_run_since(repo):
    quiet = {"run": "true", "expect": {"changes": False}}
    stray = {"cwd": str(repo.side), "run": f"echo stray > '{repo.dir}/tracked.txt'"}
    repo.env["GIT_TRACE"] = str(trace := repo.side / "trace")
    repo.run({"nodes": {"a": quiet, "b": quiet, "stray": stray, "c": quiet}}).exits(0)
    assert trace.read_text().count("git status") == 5

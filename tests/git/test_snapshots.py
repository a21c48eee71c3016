"""A snapshot misses no change, stores no secret, and leaves the user's repository as it is."""

import hashlib
import os
import signal
import zlib
from zipfile import ZipFile

import pytest

from tests.support.agents import fake_claude
from tests.support.moving import export
from tests.support.project import wait_for
from tests.support.repository import needs
from tests.support.shell_agent import fail_after, user

TOUCHING = "nodes: {a: {run: touch data.bin, expect: {changes: true}}}"
CHECKED = "nodes: {test: {check: mark check}, ship: {run: switch up}}"
SECRET = "hunter2-7Kq9xW"


@pytest.fixture
def data(repo):
    """More untracked files than a snapshot stores."""
    return [repo.write(f"data/{number:03}", f"old {number:03}") for number in range(600)]


def changes_by_node(repo):
    finished = (event for event in repo.events() if event["type"] == "node_finished" and event["changes"])
    return {event["path"]: [change["path"] for change in event["changes"]] for event in finished}


def stored(repo):
    """The text of the run's own git objects."""
    objects = (zlib.decompress(file.read_bytes()) for file in repo.home.glob("runs/*/snapshots/??/*"))
    return b"\n".join(objects).decode(errors="replace")


def git_folder(repo):
    return {file: file.read_bytes() for file in (repo.dir / ".git").rglob("*") if file.is_file()}


def test_its_id_is_that_of_the_commit_which_git_would_make(repo):
    repo.write(".gitattributes", "*.txt text eol=crlf\n*.up filter=upper\n")
    repo.git("config", "filter.upper.clean", "tr a-z A-Z")
    repo.write("folder/file", "")
    repo.commit()
    script = r"""
        printf 'one\r\n' > new.txt; echo text > a.up; ln -s nowhere link; touch run.sh $'odd\n"name'; chmod +x run.sh
        rm -r folder tracked.txt; touch folder; mkdir tracked.txt; touch tracked.txt/inside; echo ignored >> flow.yaml
    """
    before = git_folder(repo)
    repo.run({"nodes": {"first": {"run": "touch passing"}, "edit": {"run": f"rm passing; {script}"}}}).exits(0)
    assert git_folder(repo) == before
    repo.commit()
    snapshot = [event for event in repo.events() if event["type"] == "snapshot_taken"][-1]["snapshot"]
    assert snapshot["id"] == repo.git("rev-parse", "HEAD^{tree}").strip()


EDITS = {
    "appended": ("echo more >> data/001", ["data/001"]),
    "same-size-and-time": (
        "cp -p data/002 ../was; printf 'new 002' > data/002; touch -r ../was data/002",
        ["data/002"],
    ),
    "the-same-unread": ("cp -p data/599 ../was; printf 'new 599' > data/599; touch -r ../was data/599", ["data/599"]),
    "replaced": ("printf new > ../new; mv ../new data/003", ["data/003"]),
    "made-executable": ("chmod +x data/004", ["data/004"]),
    "deleted": ("rm data/005", ["data/005"]),
    "only-touched": ("touch data/006 tracked.txt", []),
    "edited": ("echo more >> tracked.txt", ["tracked.txt"]),
    "restored": ("git checkout -q tracked.txt", ["tracked.txt"]),
    "only-staged": ("git add data/007; git rm -q --cached tracked.txt", []),
    "a-cache": ("mkdir __pycache__; touch __pycache__/a.pyc; git add __pycache__", []),
    "an-empty-repository": ("git init -q inner", ["inner"]),
    "inside-that": ("touch inner/file", ["inner"]),
    "a-pipe": ("rm .gitignore; mkfifo .gitignore.not; echo flow.yaml > .gitignore", []),
}


@pytest.mark.slow
def test_each_edit_is_its_own_nodes(repo, data):
    repo.run({"nodes": {name: {"run": script} for name, (script, _) in EDITS.items()}}).exits(0)
    assert changes_by_node(repo) == {name: paths for name, (_, paths) in EDITS.items() if paths}


def test_a_node_that_is_cancelled_notes_its_changes(repo):
    nodes = {"slow": {"run": "touch new $SIDE/begun; sleep 100"}, "bad": {"needs": [], "run": "await begun; false"}}
    repo.run({"nodes": nodes}).exits(1)
    assert changes_by_node(repo)["slow"] == ["new"]


@pytest.mark.slow
def test_so_does_a_run_that_is_stopped_at_once(repo):
    script = "switch go || { trap : TERM; touch new; mark begun; sleep 100 || sleep 100; }"
    running = repo.start_run({"nodes": {"test": {"run": "true"}, "slow": {"run": script}}})
    wait_for(lambda: repo.marks)
    repo.sandrun("stop", "last", "--now").exits(0)
    assert repo.finish(running).code == -signal.SIGTERM
    repo.flip("go")
    assert "was changed" not in repo.resume().exits(0).err


class TestUnreadFiles:
    def test_a_resume_sees_a_change_to_one_and_no_other(self, repo, data):
        repo.run(CHECKED).exits(1)
        assert "old 000" in stored(repo) and "old 599" not in stored(repo)
        for file in data[:400]:
            file.unlink()  # Now all the rest could be stored.
        repo.resume().exits(1)
        repo.resume().exits(1)
        assert repo.take_marks() == ["check"] * 2 and "old 599" not in stored(repo)
        times = data[599].stat()
        data[599].write_text("new 599")
        os.utime(data[599], ns=(times.st_atime_ns, times.st_mtime_ns))
        assert "data/599" in repo.resume().exits(1).err and repo.marks == ["check"]

    def test_a_data_set_leaves_room_for_the_users_notes(self, repo):
        for number in range(4):
            repo.write(f"data/{number}", f"DATA {number} ".ljust(2**20, "."))
        repo.write("todo.md", "my own notes")
        repo.run("nodes: {a: {run: 'true'}}").exits(0)
        assert "my own notes" in stored(repo) and "DATA" not in stored(repo)

    def test_one_huge_file_does_not_crowd_out_a_large_one(self, repo):
        (repo.dir / "data.bin").write_bytes(bytes(3 * 2**20))
        repo.write("thesis.txt", "my own thesis".ljust(2**20, "."))
        repo.run("nodes: {a: {run: 'true'}}").exits(0)
        assert "my own thesis" in stored(repo)

    def test_a_node_that_edits_one_has_changed_the_tree(self, repo, data):
        workflow = """
            nodes:
              look: {run: cat data/*, expect: {changes: false}}
              edit: {run: 'for file in data/*; do printf new > $file; done', expect: {changes: true}}
        """
        repo.run(workflow).exits(0)
        assert len(changes_by_node(repo)["edit"]) == 600

    @pytest.mark.slow
    def test_touching_one_is_no_proof_of_a_change(self, repo):
        (repo.dir / "data.bin").write_bytes(bytes(9 * 2**20))
        assert "may only have touched data.bin" in repo.run(TOUCHING).exits(1).error["message"]
        repo.resume().exits(1)
        repo.edit("touch", "echo >>")
        repo.resume().exits(0)

    def test_a_huge_file_that_a_node_makes_is_a_change_and_is_not_stored(self, repo):
        repo.run("nodes: {a: {run: 'yes HUGE | head -c 17000000 > huge || true', expect: {changes: true}}}").exits(0)
        assert "HUGE" not in stored(repo)

    @pytest.mark.parametrize("ending", ["true", "false"])
    def test_an_export_leaves_them_out_with_those_that_hold_a_secret(self, repo, ending):
        (repo.dir / "data.bin").write_bytes(bytes(9 * 2**20))
        repo.write("login.txt", secret := "a-long-secret-value")
        repo.write("notes.txt", "harmless")
        repo.env["PLAIN"] = secret
        repo.run({"secrets": ["PLAIN"], "nodes": {"a": {"run": f"echo more >> tracked.txt; {ending}"}}})
        names = {name.rpartition("/")[2] for name in ZipFile(export(repo)).namelist()}
        assert names & {"data.bin", "login.txt", "notes.txt", "tracked.txt"} == {"notes.txt", "tracked.txt"}

    @pytest.mark.slow
    def test_the_journal_does_not_grow_with_them(self, repo):
        for number in range(1500):
            repo.write(f"data/{number:04}", "old")
        repo.run(CHECKED).exits(1)
        repo.resume().exits(1)
        assert (repo.run_folders[0] / "events.jsonl").stat().st_size < 20_000 and repo.take_marks() == ["check"]


class TestSecrets:
    @pytest.mark.parametrize(
        ("there", "script"),
        [
            ({}, "echo $DB_PASSWORD > notes.txt"),
            ({}, "echo $DB_PASSWORD >> tracked.txt"),
            ({}, "{ seq 100000; echo $DB_PASSWORD; } > long.txt"),
            ({".env": "OTHER=private-word\n"}, "echo more >> .env"),
            ({"settings.py": 'API_KEY = "private-7Hq2xZp9Lk4"\n'}, "true"),
            ({"settings.py": 'API_KEY = "private-7Hq2xZp9Lk4"\n'}, "echo more >> settings.py"),
            ({"sub/.env": "API_KEY=private-7Hq2xZp9Lk4\n"}, "mv sub/.env sub/old"),
            ({".gitignore": ".env", ".env": "API_KEY=private-7Hq2xZp9Lk4\n"}, "cp .env copy; cat .env >> tracked.txt"),
        ],
    )
    def test_are_not_stored(self, repo, there, script):
        repo.env["DB_PASSWORD"] = SECRET
        for name, text in there.items():
            repo.write(name, text)
        repo.run({"nodes": {"a": {"run": f"echo harmless > plain.txt; {script}"}}}).exits(0)
        assert "harmless" in stored(repo) and SECRET not in stored(repo) and "private" not in stored(repo)
        assert "private-7" not in repo.everything_recorded()

    def test_nor_is_one_that_the_run_learns_of_later(self, repo):
        nodes = {
            "fetch": {"run": "echo $((7 * 1234567891234))x > fetched; echo harmless > plain.txt"},
            "read": {"run": "cat fetched"},
            "use": {"run": "true", "env": {"API_TOKEN": "{{ nodes.read.output }}"}},
        }
        repo.run({"nodes": nodes}).exits(0)
        assert "harmless" in stored(repo) and str(7 * 1234567891234) not in stored(repo)

    def test_nor_is_a_copy_in_a_worktree(self, repo):
        repo.write("local.cfg", "private-word")
        repo.run({"nodes": {"a": {"run": "echo harmless > plain.txt", "worktree": {"copy": "local.cfg"}}}}).exits(0)
        assert "harmless" in stored(repo) and "private" not in stored(repo)

    def test_leave_no_hash_to_test_a_guess_against_and_may_be_rotated(self, repo):
        repo.env["DB_PASSWORD"] = SECRET
        fail_after(repo, write={"run": "mark write; echo $DB_PASSWORD > login.txt"})
        blob = hashlib.sha1(f"blob {len(SECRET) + 1}\0{SECRET}\n".encode()).hexdigest()
        assert blob not in repo.everything_recorded()
        assert "was changed" not in repo.resume(env={"DB_PASSWORD": "rotated-9Zx"}).exits(0).err
        assert repo.marks == [] and SECRET not in stored(repo)


@needs("git-lfs")
def test_lfs_does_not_write_to_the_users_store(repo):
    user(repo, "git lfs install --local; git lfs track '*.bin'; git add .; git commit -qm lfs")
    repo.run("nodes: {a: {run: echo data > new.bin, expect: {changes: true}}}").exits(0)
    assert not [file for file in (repo.dir / ".git/lfs/objects").rglob("*") if file.is_file()]


def test_a_repository_of_sha256_and_with_a_colon_in_its_path(repo):
    user(repo, "git init -q --object-format=sha256 ../a:b; cd ../a:b; touch file; git add .; git commit -qm first")
    node = {"cwd": "../a:b", "run": "echo more >> file; touch .env", "expect": {"changes": True}}
    repo.run({"nodes": {"edit": node}}).exits(0)
    assert changes_by_node(repo) == {"edit": [".env", "file"]}


@pytest.mark.slow
def test_a_node_that_a_kill_cut_off_keeps_its_changes(repo):
    script = """
        if call_number < 4:
            open(f"made-{call_number}", "w").close()
        time.sleep(100) if call_number == 3 else answer("Done.")
    """
    fake_claude(repo, script)
    nodes = {name: {"agent": "claude", "prompt": "Go", "expect": {"changes": True}} for name in "abc"}
    process = repo.start_run({"nodes": nodes})
    wait_for((repo.dir / "made-3").exists)
    process.kill()
    process.wait()
    repo.resume().exits(0)
    assert changes_by_node(repo)["c"] == ["made-3"]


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
    assert not [*repo.home.glob("runs/*/indexes")]


def test_a_verdict_takes_over_the_last_snapshot_only_if_no_program_has_run_since(repo):
    quiet = {"run": "true", "expect": {"changes": False}}
    stray = {"cwd": str(repo.side), "run": f"echo stray > '{repo.dir}/tracked.txt'"}
    repo.env["GIT_TRACE"] = str(trace := repo.side / "trace")
    repo.run({"nodes": {"a": quiet, "b": quiet, "stray": stray, "c": quiet}}).exits(0)
    assert trace.read_text().count("git status") == 5

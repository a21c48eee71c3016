"""The memory is users' data: it is private, it opens in later releases, and damage to it forgets nothing."""

import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support.backlog import HOPELESS
from tests.support.project import FIXTURES

MARK = {"run": ["mark", "{{ item.number }}"]}
SECRET = "sk-0123456789abcdef"


def sql(file, statement):
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute(statement)


DAMAGE = {
    "emptied": lambda data: b"",
    "text": lambda data: b"<html>Not found</html>\n",
    "halved": lambda data: data[: len(data) // 2],
    "without its last byte": lambda data: data[:-1],
    "with a page of zeros": lambda data: data[:-4096] + bytes(4096),
    "with another key": lambda data: data.replace(b"issue17Issue", b"issue71Issue"),
    "with another state": lambda data: data.replace(b"done", b"dune", 2),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_memory_is_refused_and_left_as_it_is(backlog, damage):
    backlog.define(MARK)
    backlog.list(*range(10, 20))
    backlog.run().exits(0)
    backlog.calls()
    file, whole = backlog.memory_file, backlog.memory_file.read_bytes()
    file.write_bytes(damaged := DAMAGE[damage](whole))
    for ran in (backlog.run(), backlog.items(), backlog.items("--skip", "3")):
        assert f"{file} is damaged" in ran.exits(2).err
    assert file.read_bytes() == damaged
    file.write_bytes(whole)
    backlog.run().exits(0)
    assert backlog.calls() == ""


@pytest.mark.slow
def test_no_changed_byte_has_a_finished_item_taken_again(backlog):
    backlog.define(MARK)
    backlog.list(*range(10, 20))
    backlog.run().exits(0)
    backlog.calls()
    file, whole, chance = backlog.memory_file, backlog.memory_file.read_bytes(), random.Random(24)
    for at in chance.sample([at for at, byte in enumerate(whole) if byte], 25):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :])
        for ran in (backlog.items(), backlog.run()):
            assert ran.code in (0, 2) and "Traceback" not in ran.err, (at, ran.err)
        assert backlog.calls() == "", at


def test_a_memory_of_a_later_release_is_refused(backlog):
    backlog.items("--skip", "1").exits(0)
    sql(backlog.memory_file, "PRAGMA user_version = 2")
    assert "has memory format 2; upgrade sandrun" in backlog.run().exits(2).err


def test_the_first_format_still_opens(backlog):
    backlog.items("--skip", "1").exits(0)
    shutil.copy(FIXTURES / "memory-format-1.sqlite", backlog.memory_file)
    assert backlog.states == {"1": "done", "2": "parked", "3": "open", "4": "open", "5": "skipped"}
    assert backlog.entries["2"]["usage"]["usd"] == 0.5 and "RepeatLimitError" in backlog.entries["2"]["note"]
    told = {"run": ["mark", "{{ item.number }}", "{{ nodes.pr.output }}"]}
    backlog.define({"nodes": {"pr": {"run": "echo new", "idempotent": False}, "tell": told}})
    backlog.list(1, 3, 4, 5, n2=HOPELESS)
    backlog.run().exits(0)
    assert backlog.calls() == "3 posted 4 new"


def test_a_memory_that_cannot_be_written_has_nothing_paid_for(backlog, repo):
    backlog.list(1)
    repo.home.mkdir()
    (repo.home / "backlogs").write_text("")
    assert "cannot be used" in backlog.run().exits(1).error["message"] and backlog.calls() == ""


def test_no_secret_reaches_it(backlog, repo):
    guessed = "ghp_" + "aB3dE5gH7jK9mN1pQ2sT4vW6yZ8cF0iL2oR4"
    posts = {
        name: {"run": f"echo {text}", "idempotent": False} for name, text in (("a", "$MY_API_KEY"), ("b", guessed))
    }
    nodes = {**posts, "end": {"run": ["sh", "-c", "{{ item.do }}"]}}
    backlog.define({"nodes": nodes})
    scripts = [f"echo {SECRET} {guessed}", f"echo {'x' * 250} {SECRET} {guessed} >&2; exit 1"]
    backlog.set_list([{"number": key, "title": f"Leak {SECRET}", "do": do} for key, do in enumerate(scripts)])
    backlog.run(env={"MY_API_KEY": SECRET}).exits(1)
    stored = backlog.memory_file.read_bytes()
    assert b"Leak ***" in stored and b"sk-01" not in stored and b"ghp_aB3" not in stored
    assert backlog.memory_file.stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_a_dry_run_and_a_test_leave_it_alone(backlog, repo):
    backlog.define(MARK, gate={"run": "false"})
    backlog.list(1)
    stubs = {"issues": {"output": [{"number": 1}, {"number": 2}]}, "issue": {}, "gate": {}}
    case = {"stubs": stubs, "expect": {"nodes": {"issue": {"calls": 2}}}}
    repo.write("flow.test.yaml", {"cases": {"first": case, "second": case}})
    backlog.run("--dry-run").exits(0)
    assert not (repo.home / "backlogs").exists()
    backlog.run().exits(1)
    backlog.items("--reopen", "1").exits(0)
    before = backlog.memory_file.read_bytes()
    repo.sandrun("test", "flow.test.yaml").exits(0)
    backlog.run("--dry-run", "--resume").exits(0)
    assert backlog.memory_file.read_bytes() == before


@pytest.mark.slow
def test_it_belongs_to_the_file_and_the_repository(backlog, repo):
    backlog.define(MARK)
    backlog.list(1)
    backlog.run().exits(0)
    (repo.dir / "docs").mkdir()
    repo.sandrun("run", "../flow.yaml", cwd=repo.dir / "docs").exits(0)
    repo.git("worktree", "add", "--quiet", repo.root / "other-tree")
    shutil.copy(repo.dir / "flow.yaml", repo.root / "other-tree")
    backlog.run(cwd=repo.root / "other-tree").exits(0)
    assert backlog.calls() == "1"
    repo.git("init", "--quiet", repo.root / "other-repo")
    repo.sandrun("run", repo.dir / "flow.yaml", cwd=repo.root / "other-repo").exits(0)
    repo.sandrun("run", shutil.copy(repo.dir / "flow.yaml", repo.dir / "other.yaml")).exits(0)
    assert backlog.calls() == "1 1"

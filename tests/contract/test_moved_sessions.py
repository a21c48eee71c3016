"""The real CLIs carry on a sandboxed session after the run has moved."""

import zipfile

import pytest

from tests.contract.test_sandboxed import LOGIN, log_in
from tests.support.moving import move, publish
from tests.support.repository import worktree_folders

pytestmark = pytest.mark.usefixtures("bubblewrap")


@pytest.mark.parametrize("cli", ["claude", "codex"], indirect=True)
def test_a_session_moves_without_its_login_and_goes_on_in_the_new_worktree(cli, repo):
    log_in(cli)
    publish(repo)
    rights = {"args": ["--allowedTools=Bash"]} if cli.name == "claude" else {"permissions": "full"}
    nodes = {
        "first": {"prompt": "question-one"},
        "gate": {"run": "test -e go"},
        "second": {"prompt": "question-two", "session": {"continue": "first"}, **rights},
    }
    cli.run([{"text": "answer-one"}], {"sandbox": "bubblewrap", "worktree": {"merge": True}, "nodes": nodes}).exits(1)
    other = cli.project = move(repo)
    with zipfile.ZipFile(repo.side / "run.zip") as archive:
        assert not any(LOGIN.encode() in archive.read(name) for name in archive.namelist())
    (worktree_folders(other)[0] / "go").touch()
    cli.sandrun([cli.shell_turn("touch made"), {"text": "answer-two"}], "resume", "last").exits(0)
    assert all(said in cli.requests[0] for said in ("question-one", "answer-one", "question-two"))
    assert (other.dir / "made").exists()


@pytest.mark.parametrize("cli", ["claude", "codex"], indirect=True)
def test_a_session_moves_without_the_secrets_that_its_agent_saw_and_goes_on(cli, repo):
    log_in(cli)
    publish(repo)
    made = "Made9by8a7node6Zq"
    rights = {"args": ["--allowedTools=Bash"]} if cli.name == "claude" else {"permissions": "full"}
    nodes = {
        "issue": {"run": f"echo {made[::-1]} | rev"},
        "first": {"prompt": "question-one", "env": {"MY_TOKEN": "{{ nodes.issue.output }}"}, **rights},
        "gate": {"run": "test -e go"},
        "second": {"prompt": "question-two", "session": {"continue": "first"}},
    }
    prints = cli.shell_turn("cat ~/.claude/.credentials.json ~/.codex/auth.json; echo $MY_TOKEN")
    cli.run([prints, {"text": "answer-one"}], {"sandbox": "bubblewrap", "nodes": nodes}).exits(1)
    assert LOGIN in cli.requests[-1] and made in cli.requests[-1]
    other = cli.project = move(repo)
    with zipfile.ZipFile(repo.side / "run.zip") as archive:
        everything = b"".join(map(archive.read, archive.namelist())).decode(errors="replace")
    assert LOGIN not in everything and made not in everything
    (other.dir / "go").touch()
    cli.sandrun([{"text": "answer-two"}], "resume", "last", "--accept-changes").exits(0)
    assert all(said in cli.requests[0] for said in ("[secret:login.", "answer-one", "question-two"))

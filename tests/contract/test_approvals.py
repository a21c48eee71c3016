"""plan-approve.yaml with the real claude: plan, revise, approve, implement and open a pull request."""

import json
import shlex
import sys

import pytest

from tests.support import mock_model
from tests.support.project import WORKFLOWS, wait_for
from tests.support.real_clis import UNSHARE, RealCli
from tests.support.terminal import Terminal

RUN = ("run", WORKFLOWS / "plan-approve.yaml", "-i", "task=Make it 42", "-i", "test=grep -q 42 tracked.txt")
PLANS = [{"text": "plan-one"}, {"text": "plan-two"}]


@pytest.fixture
def claude(repo):
    repo.git("init", "--quiet", "--bare", repo.side / "origin.git")
    repo.git("remote", "add", "origin", repo.side / "origin.git")
    repo.program("gh", 'mark "$1 $2" "$(cat)"; echo https://example.invalid/pull/1')
    return RealCli(repo, "claude")


def edit_turns(claude):
    return [claude.shell_turn("echo 42 > tracked.txt"), {"text": "Now it is 42."}]


def check_outcome(repo, requests):
    assert len(requests) == 4
    assert "plan-one" in requests[1] and "keep it small" in requests[1] and "plan-two" in requests[2]
    assert (repo.marks[0], repo.marks[-1]) == ("pr create Now it is 42.", "plan-two")
    shown = repo.sandrun("show", "last", "--json").json
    assert (shown["status"], shown["usage"]["input_tokens"]) == ("succeeded", 400)
    assert repo.git("--git-dir", repo.side / "origin.git", "show", f"plan-{shown['run_id']}:tracked.txt") == "42\n"


def test_across_processes(claude, repo):
    assert "| plan-one" in claude.sandrun(PLANS[:1], *RUN).exits(3).err
    requests = claude.requests
    repo.sandrun("answer", "last", "revise", "-m", "keep it small").exits(0)
    assert "| plan-two" in claude.sandrun(PLANS[1:], "resume", "last").exits(3).err
    requests += claude.requests
    repo.sandrun("answer", "last", "approve").exits(0)
    claude.sandrun(edit_turns(claude), "resume", "last").exits(0)
    check_outcome(repo, requests + claude.requests)


def test_on_a_terminal(claude, repo):
    script, log = repo.side / "turns.json", repo.side / "requests.jsonl"
    script.write_text(json.dumps([*PLANS, *edit_turns(claude)]))
    command = (*UNSHARE, sys.executable, mock_model.__file__, script, log, "sandrun", *RUN)
    terminal = Terminal(repo, shlex.join(map(str, command)), env=claude.env)
    terminal.shows("| plan-one", "approve / revise>")
    terminal.type(b"revise keep it small\n")
    wait_for(lambda: terminal.shows("| plan-two").count("approve / revise>") == 2)
    terminal.type(b"approve\n")
    assert terminal.ends(0).endswith("https://example.invalid/pull/1")
    check_outcome(repo, claude.requests)

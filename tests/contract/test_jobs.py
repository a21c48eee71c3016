"""Sessions and loops with the real CLIs."""

import pytest

from tests.support.project import WORKFLOWS

TALK = {
    "defaults": {"permissions": "read-only"},
    "nodes": {
        "first": {"prompt": "question-one"},
        "forked": {"prompt": "question-two", "session": {"fork": "first"}},
        "continued": {"prompt": "question-three", "session": {"continue": "first"}},
        "again": {"prompt": "question-four", "session": {"continue": "continued"}},
    },
}


def test_sessions_continue_and_fork_and_each_token_counts_once(cli):
    nodes = {name: node for name, node in TALK["nodes"].items() if name != "forked" or cli.name != "copilot"}
    ran = cli.run([{"text": f"answer-{name}"} for name in nodes], {**TALK, "nodes": nodes}).exits(0)
    history = dict(zip(nodes, cli.requests, strict=True))
    session = {name: node["session_id"] for name, node in ran.nodes.items()}

    assert all(said in history["again"] for said in ("question-one", "answer-first", "answer-continued"))
    assert session["first"] == session["continued"] == session["again"]
    if "forked" in nodes:
        assert "question-one" in history["forked"] and "answer-first" in history["forked"]
        assert "question-two" not in history["again"]
        assert session["forked"] != session["first"]
    usages = [node["usage"] for node in ran.nodes.values()]
    assert usages == [usages[0]] * len(nodes)
    assert (ran.json["usage"]["input_tokens"], ran.json["usage"]["output_tokens"]) == (
        100 * len(nodes),
        20 * len(nodes),
    )


@pytest.mark.parametrize("cli", ["pi"], indirect=True)
def test_a_cli_that_exits_0_without_resuming_is_an_error(cli, repo):
    (repo.dir / "elsewhere").mkdir()
    nodes = {
        "first": {"prompt": "one"},
        "second": {"prompt": "two", "session": {"continue": "first"}, "cwd": "elsewhere"},
    }
    ran = cli.run([{"text": "Hello."}], {"nodes": nodes}).exits(1)
    assert (ran.error["node"], ran.error["exit_code"]) == ("second", 0)
    assert "different project" in ran.err


@pytest.mark.parametrize("cli", ["claude", "codex"], indirect=True)
def test_fix_until_green(cli, repo):
    repo.write(
        "check.sh", 'read -r got < tracked.txt; test "$got" = 42 || { echo "FAILED: wanted 42, got $got"; exit 1; }'
    )
    repo.commit()
    turns = [
        cli.shell_turn("echo 41 > tracked.txt"),
        {"text": "It should pass now."},
        cli.shell_turn("echo 42 > tracked.txt"),
        {"text": "Corrected."},
    ]
    inputs = ["-i", "task=The number is wrong.", "-i", "test=bash check.sh"]
    ran = cli.sandrun(turns, "run", WORKFLOWS / "fix-until-green.yaml", "--json", "--agent", cli.name, *inputs).exits(0)
    assert ["wanted 42, got 41" in request for request in cli.requests] == [False, False, True, True]
    assert [run["status"] for run in ran.nodes["test"]["runs"].values()] == ["failed", "succeeded"]
    assert (repo.dir / "tracked.txt").read_text() == "42\n"

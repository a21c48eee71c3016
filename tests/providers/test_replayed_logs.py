"""Transcripts in `logs` and `show`."""

import json
import shutil

import pytest

from sandrun import limits
from sandrun.providers.replay import shortened
from sandrun.records.transcripts import Message, Note, ToolCall, ToolResult, TranscriptReader
from tests.providers.test_recorded_streams import HELLO, replay
from tests.support.agents import fake_claude, one_agent, text_agent
from tests.support.project import FIXTURES, wait_for

TOOLS = """
def run(id, command):
    assistant({"type": "tool_use", "id": id, "name": "Bash", "input": {"command": command}})

def got(id, text, failed=False):
    block = {"type": "tool_result", "tool_use_id": id, "content": text, "is_error": failed}
    emit(type="user", message={"content": [block]})
"""
FALSE_CLAIM = f"""{TOOLS}
say("I will run the tests.")
run("a", "pytest -q"); run("b", "seq 100")
got("b", "\\n".join(map(str, range(1, 101))))
got("a", "Exit code 127\\nbash: pytest: command not found", True)
open("made.txt", "w").write("x")
answer("All tests pass.\\nresult 1   ok\\x1b[2J")
"""


def entries(folder, agent, stdout):
    (folder / "stdout.log").write_text(stdout)
    return list(TranscriptReader(folder, agent, folder).read(has_ended=True))


def test_a_failed_command_stands_out_beside_the_claim_that_it_passed(repo):
    fake_claude(repo, FALSE_CLAIM)
    repo.run(one_agent()).exits(0)
    (log,) = repo.run_folders[0].glob("*/*/stdout.log")
    lines = repo.sandrun("logs", "last").exits(0).out.splitlines()
    assert lines[:6] == [
        "==> ask transcript (claude) <==",
        "prompt     Do it.",
        "agent      I will run the tests.",
        "tool 1     Bash pytest -q",
        "tool 2     Bash seq 100",
        "result 2   ok",
    ]
    assert lines[12] == f"           [... 88 lines left out; all of it is on line 5 of {log} ...]"
    assert lines[18:] == [
        "           100",
        "result 1   FAILED, exit code 127",
        "           bash: pytest: command not found",
        "agent      All tests pass.",
        "           result 1   ok",
        "in all     2 tool calls, 1 FAILED",
    ]
    assert "\n           50\n" in repo.sandrun("logs", "last", "--full").out
    assert repo.sandrun("logs", "last", "--raw").out == f"==> ask stdout <==\n{log.read_text()}"
    shown = " ".join(repo.sandrun("show", "last", "ask").exits(0).out.split())
    assert "2 tool calls, 1 FAILED 1. Bash pytest -q FAILED, exit code 127: bash: pytest: command not found 2." in shown
    assert f"changed made.txt (new) +1 -0 diff {log.with_name('changes.diff')}" in shown


def test_show_lists_an_early_failure_among_very_many_calls(project):
    fake_claude(project, TOOLS + "for n in range(1, 501): run(n, f'step{n}'); got(n, 'x', n == 7)\nanswer('Done.')")
    project.run(one_agent()).exits(0)
    shown = project.sandrun("show", "last", "ask").out
    assert "500 tool calls, 1 FAILED; 41 are listed here" in shown
    assert "step7\n" in shown and "step500\n" in shown and "step8\n" not in shown


@pytest.mark.slow
def test_a_transcript_is_followed_once_although_its_node_has_a_worktree(repo):
    half_a_line = """print('{"type":', end='', flush=True)\nwhile not switch('go'): time.sleep(0.01)\nprint('1}')"""
    fake_claude(repo, f"{TOOLS}run('a', 'make')\n{half_a_line}\ngot('a', 'made'); answer('Done.')")
    runner = repo.start_run(one_agent(worktree=True, timeout="60s"))
    wait_for(lambda: (repo.side / "calls").exists())
    follower = repo.start("sandrun", "logs", "last", "--follow", bufsize=0)
    assert [follower.stdout.readline() for _ in range(3)][2] == b"tool 1     Bash make\n"
    repo.flip("go")
    repo.finish(runner).exits(0)
    rest = "result 1   ok\n           made\nagent      Done.\nin all     1 tool call\n"
    assert repo.finish(follower).exits(0).out == rest


def test_plain_text_is_the_agents_word_even_if_it_looks_like_a_stream(project):
    project.run(text_agent(project, """print('{"type": "system"}\\n\\ntwo')""")).exits(0)
    expected = '==> ask transcript (mine) <==\nprompt     Do it.\nagent      {"type": "system"}\n\n           two\n'
    assert project.sandrun("logs", "last").out == expected


def test_a_released_record_has_a_transcript(project):
    shutil.copytree(FIXTURES / "records/format-1", project.home, dirs_exist_ok=True)
    logs = project.sandrun("logs", "db3fe38086", "ask").exits(0).out
    assert "\nprompt     " in logs and "\nagent      " in logs and '"type"' not in logs


@pytest.mark.parametrize("case", ["claude/slow-partial", "gemini/tool"])
def test_streamed_text_is_told_once_and_whole(project, case):
    answer = replay(project, case).exits(0).output[0]
    logs = project.sandrun("logs", "last").out
    assert f"\nagent      {answer}\n" in logs and logs.count(answer) == 1


@pytest.mark.parametrize("file", sorted((FIXTURES / "transcripts").glob("*/*.json")), ids=lambda file: file.stem)
def test_each_recorded_tool_call_gets_one_result(tmp_path, file):
    told = entries(tmp_path, file.parent.name, json.loads(file.read_text())["stdout"])
    calls, results = ([each.number for each in told if isinstance(each, kind)] for kind in (ToolCall, ToolResult))
    assert calls == sorted(results)


@pytest.mark.parametrize("cli", ["codex", "pi", "opencode", "gemini", "copilot"])
def test_the_format_of_an_old_declared_provider_is_seen_in_its_stream(tmp_path, cli):
    told = entries(tmp_path, "mine", json.loads((FIXTURES / f"transcripts/{cli}/tool.json").read_text())["stdout"])
    assert [type(each) for each in told[:2]] == [ToolCall, ToolResult]
    assert not told[1].is_error and "no result" not in told[1].outcome
    assert "".join(each.text for each in told if isinstance(each, Message)) == HELLO


def test_a_stream_that_was_cut_off_says_what_is_missing(tmp_path):
    call = {"type": "assistant", "message": {"content": [{"type": "tool_use", "id": "a", "name": "Bash"}]}}
    lines = [json.dumps(call), "not JSON", '{"type":"sandrun.streamed","text":"I was abo"}']
    _, stray, cut, result = entries(tmp_path, "claude", "\n".join(lines))
    assert (stray.text, cut.text) == ("not JSON", "cut off while it was being streamed: I was abo")
    assert (result.number, result.outcome) == (1, "no result in the stream")


def test_a_line_past_the_limit_is_named_and_the_rest_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LINE_BYTES", limits.MIB)
    lines = [json.dumps({"type": "sandrun.streamed", "text": text}) for text in ("x" * 3 * limits.MIB, "after")]
    note, message = entries(tmp_path, "gemini", "\n".join(lines))
    assert (type(note), note.text, message.text) == (Note, "line 1 of the stream is longer than 1 MiB", "after")


def test_only_a_long_text_is_shortened():
    assert shortened("line\n" * 15, "there") == "line\n" * 15
    note = "[... 3,400 characters left out; all of it is there ...]"
    assert shortened("x" * 5000, "there").split("\n") == ["x" * 800, note, "x" * 800]

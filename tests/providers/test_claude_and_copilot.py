"""The readers and command lines of claude and copilot, without a process."""

import json
from pathlib import Path

import pytest

from sandrun.errors import AgentError, Fault
from sandrun.event_values import Usage
from sandrun.providers.base import Call, CliFiles
from sandrun.providers.registry import CLIS
from sandrun.providers.transcript import Transcript
from tests.support.project import FIXTURES


def recorded(case):
    stdout = json.loads((FIXTURES / f"transcripts/{case}.json").read_text())["stdout"]
    return [json.loads(line) for line in stdout.splitlines()]


def read(cli, events):
    reader, transcript = CLIS[cli].format.reader(), Transcript("", [], Usage())
    for event in events:
        for each in reader.stdout(event):
            transcript.take(each)
    for each in reader.afterwards(CliFiles({}, Path(), Path, 0)):
        transcript.take(each)
    return transcript


def argv(cli, permissions="edit", args=(), **keys):
    return (
        CLIS[cli].launch(Call(None, permissions, args, Path("/"), {}, Path("/a"), Path("/f"), Path("/f"), **keys)).argv
    )


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        ("claude/subscription-limit", Fault("rate_limit", 1798792474)),
        ("claude/subscription-warning", None),
        ("claude/api-429-long", Fault("rate_limit")),
        ("claude/quota", Fault("quota")),
        ("claude/no-credentials", Fault("auth")),
        ("claude/cut-noretry", Fault("server")),
        ("claude/refused-noretry", Fault("network")),
        ("claude/max-tokens", Fault("incomplete")),
        ("claude/pause-turn", Fault("incomplete")),
        ("claude/refusal", Fault("incomplete")),
        ("claude/max-budget", None),
        ("copilot/weekly-limit", Fault("rate_limit")),
        ("copilot/cut", Fault("server")),
        ("copilot/cut-clean", Fault("server")),
        ("copilot/refused", Fault("network")),
        ("copilot/max-tokens", Fault("incomplete")),
        ("copilot/empty-reply", None),
    ],
)
def test_a_recorded_failure_has_its_kind(case, fault):
    assert read(case.partition("/")[0], recorded(case)).fault == fault


@pytest.mark.parametrize("cli", ["claude", "copilot"])
def test_a_continued_answer_is_joined(cli):
    transcript = read(cli, recorded(f"{cli}/max-tokens-once"))
    assert (transcript.answer, transcript.error) == ("PART ONE of the report, and part two.", None)


def test_a_subagents_words_are_no_part_of_the_answer():
    assert read("copilot", recorded("copilot/subagent")).answer == "THE REAL ANSWER"


def test_claudes_output_is_counted_before_the_end_and_once_among_subagents():
    def block(message_id, parent=None):
        message = {"id": message_id, "content": [], "usage": {"input_tokens": 100, "output_tokens": 1}}
        return {"type": "assistant", "message": message, "parent_tool_use_id": parent}

    end = {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 50}}
    events = [block("a"), block("b", "sub"), block("a"), block("b", "sub"), {"type": "stream_event", "event": end}]
    assert read("claude", events).usage == Usage(200, 51)


@pytest.mark.parametrize("cli", ["claude", "copilot"])
@pytest.mark.parametrize("entry", ["a),Write,Bash(b", "a,b", "*", "git:*", "a; b", "a\nb", "$X", " ", "--all"])
def test_an_entry_of_allow_cannot_widen_its_rule(cli, entry):
    with pytest.raises(AgentError, match="no pattern or shell syntax"):
        argv(cli, allow=["pytest", entry])


@pytest.mark.parametrize(("entry", "wider"), [("python -m pytest", "python"), ("npm run lint", "npm run")])
def test_an_entry_that_copilot_could_never_match_is_refused(entry, wider):
    with pytest.raises(AgentError, match=f"list `{wider}` or a script"):
        argv("copilot", allow=[entry])


@pytest.mark.parametrize(
    ("args", "last"),
    [(["--max-budget-usd", "0.5"], "0.5"), (["--max-budget-usd=9"], "--max-budget-usd=2.000001")],
)
def test_the_lower_dollar_limit_holds(args, last):
    assert argv("claude", args=args, usd_left=2)[-1] == last

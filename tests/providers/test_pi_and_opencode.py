"""Reading pi's and opencode's streams, and launching each of their versions."""

import json
import time
from pathlib import Path

import pytest

from sandrun.errors import AgentError
from sandrun.event_values import Usage
from sandrun.providers import opencode, pi
from sandrun.providers.base import Call
from sandrun.providers.transcript import Transcript
from tests.support.agents import one_agent

START = {"type": "step_start", "timestamp": 0}


def read(module, *lines):
    """An event goes to stdout, and text to stderr."""
    reader, transcript = module.PROVIDER.format.reader(), Transcript("", [], Usage())
    for line in lines:
        for event in reader.stderr(line) if isinstance(line, str) else reader.stdout(line):
            transcript.take(event)
    return transcript


def finish(reason):
    return {"type": "step_finish", "part": {"reason": reason}}


def step(text):
    return [START, {"type": "text", "part": {"text": text}}, finish("stop")]


def stream_error(message, mode="primary"):
    head = 'timestamp=2027-01-01T05:39:06.678Z level=ERROR run=1 message="stream error" small=false'
    return f'{head} agent=build mode={mode} error.error="AI_APICallError: {message}"'


@pytest.mark.parametrize(
    ("message", "kind", "wait"),
    [
        ("You have hit your ChatGPT usage limit (plus plan). Try again in ~180 min.", "rate_limit", 10800),
        ('429: {"message":"Rate limit reached. Please try again in 1m30s."}', "rate_limit", 90),
        ("429 You exceeded your current quota. Please retry in 20.5s.", "rate_limit", 20.5),
        ('400 {"error":{"message":"Your credit balance is too low to access the API."}}', "quota", None),
        ("OpenAI API error (401): no", "auth", None),
        ("503 try again in 5s", "server", None),
        ("Provider finish_reason: content_filter", "incomplete", None),
        ("Something new, about 401 things", None, None),
    ],
)
def test_pis_errors(message, kind, wait):
    before = time.time()
    failed = {"type": "message_end", "message": {"role": "assistant", "stopReason": "error", "errorMessage": message}}
    fault = read(pi, failed).fault
    assert (fault and fault.kind) == kind
    assert before + wait <= fault.retry_at <= time.time() + wait if wait else not (fault and fault.retry_at)


def test_pis_own_backoff_is_no_reset():
    retry = {"type": "auto_retry_start", "errorMessage": "429 slow down", "delayMs": 2000}
    assert read(pi, retry).fault.retry_at is None


def test_opencodes_retry_is_over_once_the_answer_begins():
    error = stream_error("Rate limit reached")
    assert read(opencode, error).fault.kind == "rate_limit"
    assert read(opencode, error, START).retry is None
    assert read(opencode, {**START, "timestamp": 2e12}, error).retry is None
    assert read(opencode, stream_error("Rate limit reached", "subagent")).retry is None
    assert read(opencode, START, finish("unknown"), START).fault.kind == "server"


@pytest.mark.slow
def test_a_silent_answer_after_a_broken_stream_outlasts_the_stall_timeout(project):
    def printing(*events):
        return "".join(f"echo '{json.dumps(event)}'\n" for event in events)

    script = f"[ $1 = --version ] && exit\n{printing(START, START)}sleep 1\n{printing(*step('Hello.')[1:])}"
    project.program("opencode", script)
    assert project.run(one_agent("opencode", stall_timeout="0.3s")).exits(0).output == "Hello."


def test_opencodes_answer_after_compaction_counts_only_if_there_was_work_left():
    prompt = {"type": "text", "part": {"text": "Go on", "synthetic": True, "metadata": {"compaction_continue": True}}}
    tool = [START, {"type": "tool_use", "part": {"tool": "read", "state": {}}}, finish("tool-calls")]
    compaction = [*step("summary"), prompt]
    assert not read(opencode, *step("first"), *compaction).is_finished
    assert read(opencode, *step("first"), *compaction, *step("second")).answer == "first"
    assert read(opencode, *tool, *compaction, *step("second")).answer == "second"
    assert read(opencode, *step("first"), *compaction, *tool, *step("second")).answer == "second"


@pytest.mark.parametrize("version", [(1, 19, 5), (2, 2, 5)])
@pytest.mark.parametrize("entry", ["*", "git ?ush", "cat {file:notes}"])
def test_an_entry_of_allow_is_never_a_pattern(version, entry):
    call = Call(None, "edit", [], Path(), {}, Path(), Path(), Path(), allow=[entry])
    with pytest.raises(AgentError, match="literally"):
        opencode.for_version(version).launch(call)


def test_validate_says_why_opencode_cannot_take_an_entry(project):
    project.write("w.yaml", "nodes:\n  a: {agent: opencode, prompt: Go., allow: ['git *']}\n")
    assert "would not take the `*` in `git *` literally" in project.sandrun("validate", "w.yaml").exits(2).err


def test_opencode_1_takes_no_allow_under_read_only():
    call = Call(None, "read-only", [], Path(), {}, Path(), Path(), Path(), allow=["pytest"])
    with pytest.raises(AgentError, match="cannot keep a shell from writing"):
        opencode.for_version((1, 19, 5)).launch(call)


def test_an_unsupported_version_is_refused_at_the_start_or_else_fails_its_node(project):
    project.program("opencode", 'mark "$1"; echo opencode v3.0.0')
    refused = project.run(one_agent("opencode")).exits(2)
    assert "cannot enforce the permissions of opencode 3.0.0" in refused.err and "@opencode/cli@" in refused.err
    assert "cannot enforce" in project.run(one_agent("opencode", when="1 == 1")).exits(1).error["message"]
    assert project.marks == ["--version"] * 2


@pytest.mark.parametrize("is_from_npm", [False, True])
def test_the_version_is_asked_for_at_most_once(project, is_from_npm):
    events = "\n".join(map(json.dumps, step("Hello.")))
    script = f"""[ $1 = --version ] && {{ mark asked; echo 2.0.0; exit; }}
        case "$*" in *--standalone*) echo '{events}';; esac"""
    project.program("opencode", script)
    if is_from_npm:
        (project.bin / "package.json").write_text(json.dumps({"version": "2.0.0", "bin": {"opencode": "./opencode"}}))
    project.run(one_agent("opencode", for_each=[1, 2, 3])).exits(0)
    assert project.marks == ([] if is_from_npm else ["asked"])

"""The readers of codex and gemini, fed directly."""

import json
import os
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from sandrun.event_values import Usage
from sandrun.providers import codex, gemini, stream
from sandrun.providers.base import Call, CliFiles
from sandrun.providers.cli_home import read_part
from sandrun.providers.transcript import Transcript
from tests.support.agents import SIGNAL
from tests.support.project import FIXTURES

READERS = {"codex": codex.CodexReader, "gemini": gemini.GeminiReader}
THREAD = "01a2d00b-7a5a-7551-9f7b-e9b3a13a9f35"
BEGAN = 1798786742.8
SPENT = {"type": "turn.failed", "error": {"message": "You\u2019ve hit your usage limit. Try again later."}}


def read(cli, home, *lines, since=BEGAN, **env):
    """A dict is an event on stdout, and a string a line on stderr."""
    reader, transcript = READERS[cli](), Transcript("", [SIGNAL], Usage())
    events = [event for line in lines for event in (reader.stdout if isinstance(line, dict) else reader.stderr)(line)]
    for event in [*events, *reader.afterwards(CliFiles({"HOME": str(home), **env}, home, Path, since))]:
        transcript.take(event)
    return transcript


def replay(case, home):
    recorded = json.loads((FIXTURES / "transcripts" / f"{case}.json").read_text())
    lines = [*map(json.loads, recorded["stdout"].splitlines()), *recorded["stderr"].splitlines()]
    return read(case.partition("/")[0], home, *lines)


def item(sort, **keys):
    return {"type": "item.completed", "item": {"id": "1", "type": sort, **keys}}


def session_file(home, thread, *entries):
    file = home / f".codex/sessions/2027/01/01/rollout-2027-01-01T06-59-02-{thread}.jsonl"
    file.parent.mkdir(parents=True, exist_ok=True)
    lines = [{"timestamp": "2027-01-01T06:59:04.000Z", "type": sort, "payload": payload} for sort, payload in entries]
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return file


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        ("codex/401", "auth"),
        ("codex/quota", "quota"),
        ("codex/usage-limit", "rate_limit"),
        ("codex/max-tokens", "incomplete"),
        ("codex/content-filter", "incomplete"),
        ("codex/preamble-then-refusal", "incomplete"),
        ("gemini/401", "auth"),
        ("gemini/no-credentials", "auth"),
        ("gemini/quota", "rate_limit"),
        ("gemini/cut", "server"),
        ("gemini/truncated", "server"),
        ("gemini/tool-then-safety", "incomplete"),
    ],
)
def test_a_recorded_failure_gets_its_kind(case, kind, tmp_path):
    assert replay(case, tmp_path).fault.kind == kind


def test_geminis_reset_is_the_providers_and_never_its_own_backoff(tmp_path):
    assert replay("gemini/quota-reset", tmp_path).fault.retry_at == pytest.approx(time.time() + 10800, abs=60)
    assert replay("gemini/quota", tmp_path).fault.retry_at is None
    notice = ["Attempt 1 failed: Slow down.", "Suggested retry after 2s.. Retrying after 900000ms..."]
    retry = read("gemini", tmp_path, *notice).retry
    assert (retry.wait, retry.fault.retry_at) == (900, pytest.approx(time.time(), abs=60))


def test_unknown_wording_has_no_kind(tmp_path):
    words = {"message": "Something new about a 401 and a rate limit."}
    assert read("codex", tmp_path, {"type": "turn.failed", "error": words}).fault is None
    assert read("gemini", tmp_path, {"type": "result", "status": "error", "error": words}).fault is None


def test_a_tools_error_that_gemini_repeats_is_no_retry(tmp_path):
    line = "Attempt 1 failed with status 401. Retrying with backoff..."
    result = {"type": "tool_result", "error": {"type": "mcp_tool_error", "message": f"It said:\n{line}"}}
    assert read("gemini", tmp_path, result, line).retry is None
    assert read("gemini", tmp_path, line).retry.fault.kind == "auth"


def test_a_gemini_subagents_new_request_ends_its_earlier_retries():
    reader = gemini.GeminiReader()
    [*reader.stdout({"type": "tool_use", "tool_name": "invoke_agent"})]
    first, second = ([*reader.stderr(f"Attempt {n} failed. Retrying with backoff...")] for n in (1, 2))
    assert [*map(type, first + second)] == [stream.Recovered, stream.Retrying, stream.Retrying]


def test_codexs_sleep_counts_in_either_order_but_not_after_progress(tmp_path):
    notice = {"type": "error", "message": "Reconnecting... 1/5 (unexpected status 503 Service Unavailable: x)"}
    logged = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}Z  WARN codex_core::responses_retry: x retries=1 delay=900.5s"
    for lines in ((notice, logged), (logged, notice)):
        retry = read("codex", tmp_path, *lines).retry
        assert (retry.wait, retry.fault.kind, retry.fault.retry_at) == (pytest.approx(900, abs=60), "server", None)
    assert read("codex", tmp_path, notice, item("reasoning"), logged).retry is None


def test_commentary_neither_signals_nor_replaces_the_answer(tmp_path):
    remark = item("agent_message", text=SIGNAL, phase="commentary")
    assert not read("codex", tmp_path, remark).gave_signal
    whole = read("codex", tmp_path, remark, item("agent_message", text="42"), remark, {"type": "turn.completed"})
    assert (whole.answer, whole.error, whole.gave_signal) == ("42", None, False)


def test_bwraps_words_fail_a_call_only_if_no_command_ran(tmp_path):
    assert "Ubuntu 24.04" in replay("codex/no-userns", tmp_path).error.message
    words = "bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted\n"
    refused, ran = (item("command_execution", aggregated_output=words, exit_code=code) for code in (1, 0))
    assert read("codex", tmp_path, refused, {"type": "turn.completed"}).error
    assert read("codex", tmp_path, refused, ran, {"type": "turn.completed"}).error is None


def test_the_reset_is_that_of_the_spent_window_and_of_this_call(tmp_path):
    windows = {"primary": {"used_percent": 40, "resets_at": 5}, "secondary": {"used_percent": 100, "resets_at": 9}}
    session_file(tmp_path, THREAD, ("event_msg", {"type": "token_count", "info": None, "rate_limits": windows}))
    lines = ({"type": "thread.started", "thread_id": THREAD}, SPENT)
    assert read("codex", tmp_path, *lines).fault.retry_at == 9
    assert read("codex", tmp_path, *lines, since=BEGAN + 10).fault.retry_at is None


def test_the_subagents_of_subagents_count_and_one_without_a_file_is_at_least(tmp_path):
    child, grandchild, stranger = (f"01a2d00b-7cf5-7600-bcd8-00000000000{n}" for n in "123")
    for thread, root, used in ((child, THREAD, 1), (grandchild, THREAD, 10), (stranger, stranger, 100)):
        records = [
            ("token_usage_record", {"thread_id": by, "usage": {"input_tokens": used}}) for by in (THREAD, thread)
        ]
        session_file(tmp_path, thread, ("session_meta", {"session_id": root}), *records)
    lines = ({"type": "thread.started", "thread_id": THREAD}, item("collab_tool_call", receiver_thread_ids=[child]))
    assert read("codex", tmp_path, *lines).usage == Usage(11)
    assert replay("codex/subagent", tmp_path).usage == Usage(300, 60, at_least=True)


def test_only_a_bounded_part_of_a_regular_file_is_read(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/file").write_text("0123456789")
    (tmp_path / "folder-link").symlink_to("real")
    (tmp_path / "link").symlink_to("real/file")
    os.mkfifo(tmp_path / "pipe")
    assert read_part(tmp_path, Path("real/file"), 3, from_end=True) == b"789"
    for name in ("folder-link/file", "link", "pipe", "pipe/file", "real", "missing"):
        assert read_part(tmp_path, Path(name), 3) == b""


@pytest.mark.parametrize(
    ("reason", "kind"), [("STOP", None), ("SAFETY", "incomplete"), ("RECITATION", "incomplete"), (None, "server")]
)
def test_geminis_last_finish_reason_decides(tmp_path, reason, kind):
    responses = [[{"candidates": [{"finishReason": each}]}] for each in ("MAX_TOKENS", reason)]
    lines = [json.dumps({"method": "generateContentStream", "response": each}, separators=",:") for each in responses]
    (tmp_path / "recording").write_text("\n".join(lines))
    env = {gemini.RECORDING_VARIABLE: str(tmp_path / "recording")}
    fault = read("gemini", tmp_path, {"type": "result", "status": "success"}, **env).fault
    assert (fault and fault.kind) == kind


@pytest.mark.parametrize(("login", "records"), [("gemini-api-key", True), ("oauth-personal", False)])
def test_gemini_records_its_responses_only_under_a_key(tmp_path, login, records):
    (tmp_path / ".gemini").mkdir()
    (tmp_path / ".gemini/settings.json").write_text(json.dumps({"security": {"auth": {"selectedType": login}}}))
    call = Call(None, "full", [], tmp_path, {"HOME": str(tmp_path), "GEMINI_API_KEY": "dummy"}, *[tmp_path] * 3)
    assert any(word.startswith("--record-responses") for word in gemini.launch(call).argv) is records

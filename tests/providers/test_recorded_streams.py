"""Streams recorded from the real CLIs against mock models, played back through sandrun."""

import json

import pytest

from tests.support.agents import SIGNAL, one_agent
from tests.support.project import FIXTURES

HELLO = "Hello from the mock."
RECORDED_PROMPT = f"Say hello. When finished print {SIGNAL}"


def replay(project, case, *flags, **keys):
    """A stream that was still going when its recording stopped hangs at that point."""
    cli = case.partition("/")[0].partition("-")[0]
    recorded = json.loads((FIXTURES / "transcripts" / f"{case}.json").read_text())
    for stream in ("stdout", "stderr"):
        (project.side / stream).write_text(recorded[stream])
    ending = "exec sleep 1000" if recorded["exit_code"] is None else f"exit {recorded['exit_code']}"
    project.program(cli, f'[ "$1" = --version ] && exit; cat "$SIDE/stderr" >&2; cat "$SIDE/stdout"; {ending}')
    workflow = one_agent(cli, RECORDED_PROMPT, **keys)
    return project.run({**workflow, "output": ["{{ nodes.ask.output }}", "{{ nodes.ask.completed }}"]}, *flags)


@pytest.mark.parametrize(
    ("case", "answer", "tokens", "usd"),
    [
        ("claude/ok", HELLO, 120, 0.0004),
        ("claude/slow-partial", "".join(f"token{number} " for number in range(20)), 120, 0.0004),
        ("claude/background-tool-finishes", HELLO, 360, 0.0012),
        ("codex/tool", HELLO, 240, None),
        ("codex/builtin-ok", HELLO, 120, None),
        ("codex/perm-readonly-shell", HELLO, 240, None),
        ("pi/tool", HELLO, 240, 0.0012),
        ("pi/429-recovers", HELLO, 120, 0.0006),
        ("opencode/tool", HELLO, 240, 0.0012),
        ("gemini/tool", HELLO, 240, None),
        ("copilot/tool", HELLO, 0, None),
    ],
)
def test_a_success_gives_its_answer_and_an_echoed_prompt_is_no_signal(project, case, answer, tokens, usd):
    ran = replay(project, case).exits(0)
    assert ran.output == [answer, False]
    usage = ran.json["usage"]
    assert (usage["input_tokens"] + usage["output_tokens"], usage["usd"]) == (tokens, usd)


@pytest.mark.parametrize(
    ("case", "exit_code", "source", "cause", "retryable"),
    [
        ("claude/401-noretry", 1, "result", "Invalid API key", False),
        ("claude/401-uncapped", 1, "result", "Invalid API key", False),
        ("claude/500-noretry", 1, "result", "500 Internal server error", True),
        ("claude/quota", 1, "result", "Credit balance is too low", False),
        ("claude/max-budget", 1, "result", "Reached maximum budget", None),
        ("claude/cut-noretry", 1, "result", "Connection dropped", True),
        ("claude/resume-unknown", 1, "stderr", "No conversation found", None),
        ("claude/empty-reply", 0, "stdout", "neither an answer nor a tool call", None),
        ("claude/slash-builtin-prompt", 0, "result", "called no model", None),
        ("codex/401", 1, "stderr", "Incorrect API key", False),
        ("codex/empty-reply", 0, "stdout", "neither an answer nor a tool call", None),
        ("codex/not-git", 1, "stderr", "Not inside a trusted directory", None),
        ("pi/401", 0, "result", "401 MOCK: incorrect API key", False),
        ("pi/429", 0, "result", "429 MOCK: rate limit", True),
        ("pi/cut-noretry", 0, "result", "terminated", True),
        ("pi/session-other-cwd-resume", 0, "stderr", "Session found in different project", None),
        ("opencode/401", 1, "result", "incorrect API key", False),
        ("opencode/unknown-model-print-logs", 1, "stderr", "Model not found: nope/nope", False),
        ("gemini/401", 145, "stderr", "incorrect API key", False),
        ("gemini/500-noretry", 244, "stderr", "internal server error", True),
        ("gemini/truncated", 0, "result", "without a finish reason", True),
        ("gemini/untrusted", 55, "stderr", "not running in a trusted directory", None),
        ("copilot/401", 1, "result", "Authentication failed", False),
        ("copilot/500", 1, "result", "The server had an error", True),
        ("copilot/empty-reply", 1, "result", "No response was returned", None),
    ],
)
def test_a_failure_names_its_cause(project, case, exit_code, source, cause, retryable):
    ran = replay(project, case).exits(1)
    error = ran.error
    assert (error["type"], error["exit_code"], error["detail_source"]) == ("AgentError", exit_code, source)
    assert error["retryable"] is retryable
    assert cause in ran.err


def test_codexs_quota_error_is_reported_beside_the_noise_on_stderr(project):
    ran = replay(project, "codex/quota").exits(1)
    assert ran.error["detail"].startswith("WARNING: This thread")
    assert "Quota" not in ran.error["detail"]
    assert "Agent invocation failed: codex exited with code 1:\nWARNING: This thread" in ran.err
    assert (
        "\n\n  reported  Quota exceeded. Check your plan and billing details.\n  kind      quota\n  hint      "
        in ran.err
    )
    assert ran.err.endswith(f"  resume    sandrun resume {ran.json['run_id']}\n")


@pytest.mark.parametrize(
    ("case", "tool"),
    [
        ("claude/perm-acceptedits-git", "Bash"),
        ("claude/perm-readtools-write", "Write"),
        ("codex/perm-readonly-patch", "apply_patch"),
        ("pi/perm-edit-shell", "bash"),
        ("opencode/perm-edit-shell", "bash"),
        ("gemini/perm-edit-shell", "run_shell_command"),
        ("copilot/perm-write-git", "bash"),
    ],
)
def test_a_denial_fails_or_is_listed_once(project, case, tool):
    failed = replay(project, case).exits(1)
    assert failed.error["type"] == "PermissionDeniedError"
    assert f"was denied {tool}" in failed.err
    assert replay(project, case, on_denied="warn").exits(0).err.count(f"was denied {tool}") == 1


def test_a_denial_that_left_no_answer_fails_even_under_warn(project):
    assert "stopped short" in replay(project, "opencode/perm-default-outside", on_denied="warn").exits(1).err


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("codex/refused", "Connection failed"),
        ("gemini/429", "rate limit reached"),
        ("opencode/429-print-logs", "rate limit reached"),
        ("opencode/cut-print-logs", "broke off"),
        ("opencode/truncated-print-logs", "without a finish reason"),
    ],
)
def test_a_clis_own_retries_are_seen(project, case, cause):
    ran = replay(project, case, stall_timeout=0).exits(1)
    assert ran.error["type"] == "AgentError"
    assert cause in ran.error["detail"]


@pytest.mark.parametrize("cli", ["claude", "copilot"])
@pytest.mark.slow
def test_an_answer_is_not_final_while_a_background_task_runs_and_the_task_is_named(project, cli):
    ran = replay(project, f"{cli}/background-tool", "--heartbeat=1s", completion_timeout=0, idle_timeout="2s").exits(1)
    assert ran.error["type"] == "IdleTimeoutError"
    assert "it was waiting for 1 background task: sleep 300" in ran.error["message"]
    assert ", waiting for 1 background task: sleep 300" in ran.err.partition("Still running")[2]


def test_a_cli_that_silently_starts_a_new_session_is_an_error(project):
    for name, case in (("first", "tool"), ("second", "resume-unknown-name")):
        (project.side / name).write_text(
            json.loads((FIXTURES / f"transcripts/codex/{case}.json").read_text())["stdout"]
        )
    project.program("codex", 'cat "$SIDE/$(cat)"')
    nodes = {"a": {"prompt": "first"}, "b": {"prompt": "second", "session": {"continue": "a"}}}
    ran = project.run({"defaults": {"agent": "codex"}, "nodes": nodes}).exits(1)
    assert "codex did not continue the session" in ran.error["message"]


@pytest.mark.parametrize(
    ("case", "kind", "retryable"),
    [
        ("claude/litellm-key-budget", "quota", False),
        ("codex/litellm-key-budget", "quota", False),
        ("pi-1.11/litellm-key-budget", "quota", False),
        ("pi-1.11/litellm-model-budget", "quota", False),
        ("codex/llama-overflow", "request", False),
        ("opencode/litellm-upstream-died", "server", True),
        ("opencode/llama-loading", "server", True),
    ],
)
def test_a_gateways_or_a_local_servers_failure_has_its_kind(project, case, kind, retryable):
    error = replay(project, case, stall_timeout="0.2s").exits(1).error
    assert (error["type"], error["kind"], error["retryable"]) == ("AgentError", kind, retryable)


def test_a_reset_that_a_message_names_reaches_the_error(project):
    error = replay(project, "pi-1.11/litellm-rpm", stall_timeout=0).exits(1).error
    assert (error["kind"], error["retry_at"]) == ("rate_limit", 1798890409)
    assert 60 < replay(project, "copilot/api-429", "--no-breaker").exits(1).error["retry_after"] <= 120


@pytest.mark.parametrize("cli", ["claude", "pi-1.11", "opencode-2"])
def test_a_model_that_only_thinks_gives_a_short_error(project, cli):
    ran = replay(project, f"{cli}/thinks-no-answer").exits(1)
    assert "neither an answer nor a tool call" in ran.err and len(ran.err) < 3000


def test_a_tool_call_written_as_text_is_no_answer(project):
    error = replay(project, "claude/tool-call-as-text").exits(1).error
    assert "wrote a tool call as text" in error["message"] and error["detail"].startswith("<tool_call>")


def test_an_echo_of_the_schema_is_no_answer(project):
    schema = {"type": "object", "properties": {"capital": {"type": "string"}}}
    error = replay(project, "pi-1.11/schema-echo", output_schema=schema).exits(1).error
    assert error["type"] == "OutputError" and "only echoes" in error["message"]

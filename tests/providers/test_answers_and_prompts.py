"""Answers that are none, mentions in values, and errors that can be read."""

import json
import time

import pytest

from sandrun.errors import OutputError
from sandrun.providers import claude, model_apis
from sandrun.providers.answers import is_tool_call
from sandrun.providers.codex import reader as codex_reader
from sandrun.workflow.schemas import parse_output
from tests.support.agents import calls, fake_claude, one_agent

CALL = '{"name": "write", "arguments": {"path": "a.txt"}}'
SCHEMA = {"type": "object", "title": "City", "properties": {"capital": {"type": "string"}}}


@pytest.mark.parametrize(
    "answer",
    [
        f"<tool_call>\n{CALL}\n</tool_call>",
        f"I will write the file.\n\n<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call>\n",
        f"<tool_call>{CALL}",
        "<function=write>\n<parameter=path>\na.txt\n</parameter>\n</function>\n</tool_call>",
        f"[TOOL_CALLS][{CALL}]",
        f"<|python_tag|>{CALL}",
        '<|channel|>commentary to=functions.write<|message|>{"path": "a"}<|call|>',
        '```tool_code\nwrite(path="a.txt")\n```',
        CALL,
        f"Sure! <tool_call>{CALL}</tool_call>",
        f"```xml\n<tool_call>{CALL}</tool_call>\n```",
        f"<tools>\n{CALL}\n</tools>",
        '{"type": "tool_use", "name": "Write", "input": {}}',
        '{"name": "write", "arguments": "{}"}',
        f"```json\n{CALL}\n```",
        f'[{{"type": "function", "function": {CALL}}}]',
    ],
)
def test_a_tool_call_as_text_is_noticed(answer):
    assert is_tool_call(answer, "Write a.txt.")


@pytest.mark.parametrize(
    ("answer", "prompt"),
    [
        (f"The model printed:\n<tool_call>{CALL}</tool_call>\nThat is a fault of the server.", "Why?"),
        (f"The format is:\n```xml\n<tool_call>{CALL}</tool_call>\n```", "Which format?"),
        ("It parses `<tool_call>` and `</tool_call>`", "What does it parse?"),
        (f"<tool_call>{CALL}</tool_call>", "Write an example of a <tool_call>."),
        (CALL, "Answer in JSON, with a name and arguments."),
        ('{"name": "f", "parameters": {"a": 1}, "returns": "int"}', "Describe f."),
        (f"```python\nTEXT = '<tool_call>{CALL}</tool_call>'\nparts = [TEXT]\n```", "Write a fixture."),
        ('The parser now takes <tool_call> tags, and gives {"ok": true}', "Mend the parser."),
        ('{"name": "Paris"}', "Name a city."),
    ],
)
def test_an_answer_about_tool_calls_is_an_answer(answer, prompt):
    assert not is_tool_call(answer, prompt)


@pytest.mark.parametrize(
    "echo",
    [
        SCHEMA,
        {"type": "object"},
        {"$schema": "https://json-schema.org/draft/2020-12/schema", **SCHEMA},
        {"type": "object", "properties": {"capital": "Paris"}},
    ],
)
def test_an_echo_of_the_schema_is_refused(echo):
    with pytest.raises(OutputError, match="only echoes"):
        parse_output(f"Here it is:\n```json\n{json.dumps(echo)}\n```", SCHEMA, in_prose=True)


@pytest.mark.parametrize(
    ("value", "schema"),
    [
        ({}, SCHEMA),
        ({"capital": "Paris", "type": "object"}, SCHEMA),
        ({"type": "object"}, {"type": "object", "properties": {"type": {"type": "string"}}}),
        (SCHEMA, {"type": "object"}),
    ],
)
def test_data_that_looks_like_a_schema_is_taken(value, schema):
    assert parse_output(json.dumps(value), schema, in_prose=True) == value


def for_claude(value, after=""):
    mentions = claude.PROVIDER.mentions
    return mentions.escape_marked(mentions.mark(value) + after, {"notes.txt", "app", "a b"}.__contains__)


@pytest.mark.parametrize(
    "value", ["@property", '@app.route("/")', "@types/node", "@param: x", '@"text"', "@@ -1 +1 @@", "me@notes.txt"]
)
def test_a_mention_of_nothing_reaches_claude_unaltered(value):
    assert for_claude(f"  {value}\n") == f"  {value}\n"


@pytest.mark.parametrize(
    "name",
    ["notes.txt", "notes.txt#L2", "notes.txt.", "app/", '"a b"', "/etc/x", "~/x", "../x", "agent-a", "server:res://a"],
)
def test_a_mention_that_claude_would_follow_is_escaped(name):
    assert for_claude(f"See @{name} now") == f"See \\@{name} now"


def test_a_mention_is_judged_with_the_text_after_its_value():
    assert for_claude("@notes", ".txt") == "\\@notes.txt"


def test_a_file_that_an_earlier_node_made_is_not_attached(project):
    fake_claude(project, 'answer("Done.")')
    nodes = {"make": {"run": "touch made; echo @made @unmade"}, **one_agent(prompt="{{ nodes.make.output }}")["nodes"]}
    project.run({"nodes": nodes}).exits(0)
    assert calls(project)[0]["prompt"] == "\\@made @unmade"


@pytest.mark.parametrize(
    ("cli", "tool"), [("claude", "mcp__github__get_issue"), ("codex", "mcp__a"), ("gemini", "mcp_github_get_issue")]
)
def test_allow_refuses_the_name_of_a_tool(project, cli, tool):
    project.program(cli, "exit 1")
    assert f"`{tool}` is a tool" in project.run(one_agent(cli, allow=[tool])).exits(2).err


def test_a_denied_mcp_tool_is_not_sent_to_allow(project):
    fake_claude(project, 'emit(type="system", subtype="permission_denied", tool_name="mcp__ci__run_command"); hang()')
    message = project.run(one_agent()).exits(1).error["message"]
    assert "through `args`" in message and "under `allow`" not in message


def test_a_long_line_is_shortened_in_print_and_whole_in_the_json(project):
    fake_claude(project, 'emit(type="odd", text="x" * 24_000); sys.exit(1)')
    ran = project.run(one_agent()).exits(1)
    assert "x" * 24_000 in ran.error["detail"] and len(ran.err) < 3000
    for arguments in (["last"], ["last", "ask"]):
        shown = project.sandrun("show", *arguments).out
        assert "characters in all" in shown and "x" * 1000 not in shown


def test_a_failure_to_connect_names_the_address_and_no_password(project):
    fake_claude(project, "retry(None); hang()")
    project.env["ANTHROPIC_BASE_URL"] = "http://me:hunter2@127.0.0.1:9/v1?key=hunter2"
    ran = project.run(one_agent(stall_timeout=0)).exits(1)
    assert "no connection to 127.0.0.1:9;" in ran.err and "hunter2" not in ran.err


@pytest.mark.parametrize(
    ("fault_of", "message", "kind"),
    [
        (codex_reader.fault_in, "Failed to refresh token: 503 Service Unavailable", "server"),
        (codex_reader.fault_in, '{"detail": "The model is not supported with a ChatGPT account."}', "request"),
        (codex_reader.fault_in, '{"error": {"message": "ExceededBudget: User=a over budget."}}', "quota"),
        (model_apis.fault_of, "Token refresh failed: 503", "server"),
        (model_apis.fault_of, "Token refresh failed: 401", "auth"),
        (model_apis.fault_of, "OAuth refresh failed for a: OpenAI Codex token refresh failed (401): {}", "auth"),
        (model_apis.fault_of, "You have reached your specified workspace API usage limits.", "quota"),
    ],
)
def test_renewals_and_spend_limits_have_their_kinds(fault_of, message, kind):
    assert fault_of(message).kind == kind


@pytest.mark.parametrize(("seconds_left", "kind"), [(-60, "server"), (3600, "auth")])
def test_claudes_401_is_an_outage_only_while_its_login_awaits_a_renewal(project, seconds_left, kind):
    login = {"refreshToken": "dummy", "expiresAt": (time.time() + seconds_left) * 1000}
    project.write("config/.credentials.json", json.dumps({"claudeAiOauth": login}))
    project.env["CLAUDE_CONFIG_DIR"] = str(project.dir / "config")
    fake_claude(project, 'emit(type="system", subtype="init", session_id="s", apiKeySource="none"); fail("no", 401)')
    assert project.run(one_agent()).exits(1).error["kind"] == kind


@pytest.mark.parametrize(("window", "kind"), [("overage", "quota"), ("five_hour", "rate_limit")])
def test_claudes_spend_limit_is_quota_unless_a_spent_window_will_reset(project, window, kind):
    limit = {"status": "rejected", "rateLimitType": window, "resetsAt": int(time.time()) + 3600}
    script = f'emit(type="rate_limit_event", rate_limit_info={limit}); fail("Hit your monthly spend limit", 429)'
    fake_claude(project, script)
    assert project.run(one_agent()).exits(1).error["kind"] == kind


@pytest.mark.parametrize(("cause", "code"), [("Request timed out.", 0), ("503 Loading model", 0), ("429 Slow down", 1)])
def test_a_slow_first_token_is_not_a_stall(project, cause, code):
    notice = json.dumps({"type": "auto_retry_start", "delayMs": 1, "errorMessage": cause})
    answer = json.dumps({"type": "message_end", "message": {"role": "assistant", "content": "Hello."}})
    script = f"echo '{notice}'; sleep 0.6; echo '{answer}'; echo '{{\"type\":\"agent_end\"}}'"
    project.program("pi", f'[ "$1" = --version ] && exit; {script}')
    project.run(one_agent("pi", stall_timeout="0.1s")).exits(code)

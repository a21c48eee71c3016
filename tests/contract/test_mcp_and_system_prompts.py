"""The manual's ways to give an agent an MCP server and instructions work with the real CLIs."""

import json
import re

import pytest
import yaml

from tests.support.agents import one_agent
from tests.support.model_apis import responses
from tests.support.project import ROOT

SECTION = (ROOT / "docs/providers.md").read_text().partition("## MCP servers and system prompts")[2]
NODES = yaml.safe_load(re.search(r"(?s)```yaml\n(.*?)```", SECTION)[1])["nodes"]
INSTRUCTION = "Answer in French."
SERVER = """
    tool = {"name": "lookup", "description": "Looks up an issue.", "inputSchema": {"type": "object", "properties": {}}}
    for request in map(json.loads, sys.stdin):
        results = {
            "initialize": {
                "protocolVersion": (request.get("params") or {}).get("protocolVersion"),
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "tracker", "version": "1"},
            },
            "tools/list": {"tools": [tool]},
            "tools/call": {"content": [{"type": "text", "text": "Issue 7 is about teapots."}]},
        }
        if "id" in request:
            reply = {"error": {"code": -32601, "message": "no such method"}}
            if request["method"] in results:
                reply = {"result": results[request["method"]]}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}))
"""
TOOLS = {
    "claude": "mcp__tracker__lookup",
    "codex": "lookup",
    "copilot": "tracker-lookup",
    "gemini": "mcp_tracker_lookup",
    "opencode": "tracker_lookup",
}


def lookup_turn(name):
    if name != "codex":
        return {"tool": [TOOLS[name], {}]}
    events = list(responses(0, "gpt-5.5", None, [TOOLS[name], {}]))
    events[1]["item"]["namespace"] = "mcp__tracker"
    return {"events": events}


@pytest.mark.parametrize("cli", ["claude", "codex", "copilot", "gemini", "opencode", "pi", "pi-1"], indirect=True)
def test_the_model_gets_the_instruction_and_a_tools_result(cli, repo):
    repo.python_program("tracker-mcp", SERVER)
    repo.write("mcp.json", re.search(r"`mcp.json` is `(.*?)`", SECTION)[1])
    if cli.name == "gemini":
        servers = {"tracker": {"command": "tracker-mcp", "trust": True}}
        repo.write(".gemini/settings.json", json.dumps({"mcpServers": servers}))
        repo.write("GEMINI.md", INSTRUCTION)
    if cli.name == "opencode":
        repo.write("opencode.json", json.dumps({"mcp": {"tracker": {"type": "local", "command": ["tracker-mcp"]}}}))
    if cli.name in ("copilot", "opencode"):
        repo.write("AGENTS.md", INSTRUCTION)
    workflow = {"nodes": {"ask": NODES[cli.name]}} if cli.name in NODES else one_agent(cli.name)
    lookup = [lookup_turn(cli.name)] if cli.name in TOOLS else []

    cli.run([*lookup, {"text": "Des théières."}], workflow).exits(0)
    assert INSTRUCTION in cli.requests[-1]
    assert ("about teapots" in cli.requests[-1]) == bool(lookup)

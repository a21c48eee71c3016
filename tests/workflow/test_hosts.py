"""The entries of a sandbox's list of hosts, what they allow, and what an agent adds. Nothing here connects."""

import json
from pathlib import Path

import pytest

from sandrun.nodes.agent.in_sandbox import with_api_hosts
from sandrun.providers.registry import CLIS
from sandrun.sandbox.bubblewrap import Bubblewrap
from sandrun.sandbox.network.connection import AllowList, Blocked, local_kind
from sandrun.sandbox.spec import Sandbox, bind_mounts
from sandrun.workflow.hosts import Host, opens_more, parse_entry, parse_host


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("https://me:pw@example.com/v1", "write only `example.com`"),
        ("example.com/v1", "a path or a range"),
        ("10.0.0.0/8", "a path or a range"),
        ("*", "network: true"),
        ("*.com", "at least two parts"),
        ("api*.example.com", "whole start of a name"),
        ("example.com:70000", "outside 1 to 65535"),
        ("example.com:https", "is not a host"),
        ("127.0.0.1", "needs the port"),
        ("localhost", "needs the port"),
        ("::1", "is not a host"),
        ("127.1:80", "neither"),
        ("0x7f000001:80", "neither"),
        ("a b", "neither"),
        ("", "is not a host"),
        ("bücher.example", "xn--"),
        ("{{ inputs.host }}", "cannot be a template"),
    ],
)
def test_a_bad_entry_says_what_is_wrong(entry, message):
    with pytest.raises(ValueError, match=message):
        parse_entry(entry)


def test_a_bad_entry_is_refused_with_its_place(project):
    ran = project.run("sandbox:\n  network: [a.test, 'https://b.test/x']\nnodes: {a: {run: 'true'}}\n").exits(2)
    assert "flow.yaml:2" in ran.err and "write only `b.test`" in ran.err


def test_an_entry_covers_its_own_name_and_ports_only():
    allowed = AllowList(["API.example.com.", "*.example.org", "git.test:22", "[0:0::1]:81"])
    inside = ["api.example.com:443", "Api.Example.Com.:80", "a.b.example.org:443", "git.test:22", "localhost:81"]
    outside = ["api.example.com:22", "x.api.example.com:443", "example.org:443", "badexample.org:443", "git.test:443"]
    assert [each for each in inside + outside if allowed.allows(parse_host(each))] == inside


def test_addresses_that_lead_to_this_machine_or_its_link_are_known():
    kinds = {
        "loopback": "127.0.0.1 127.9.9.9 0.0.0.0 0.1.2.3 :: ::1 ::ffff:127.0.0.1 64:ff9b::7f00:1",
        "link-local": "169.254.169.254 ::ffff:169.254.0.1 fe80::1 fe80::1%eth0 224.0.0.1 fd00:ec2::254",
        None: "192.0.2.1 10.0.0.1 192.168.1.1 2001:db8::1",
    }
    for kind, addresses in kinds.items():
        assert {each: local_kind(each) for each in addresses.split()} == dict.fromkeys(addresses.split(), kind)


def test_a_names_local_addresses_are_used_only_if_listed_with_that_port():
    allowed = AllowList(["a.test", "127.0.0.1:80"])
    assert allowed.usable(Host("a.test", 443), ["127.0.0.1", "192.0.2.1"]) == ["192.0.2.1"]
    assert allowed.usable(Host("a.test", 80), ["::1", "127.0.0.1"]) == ["127.0.0.1"]
    with pytest.raises(Blocked, match="link-local"):
        allowed.usable(Host("a.test", 80), ["169.254.0.1"])


def test_a_list_is_narrower_only_if_the_other_covers_all_of_it():
    outer = ["*.a.test", "b.test:443"]
    narrower = [False, [], ["x.a.test:80", "*.y.a.test", "*.a.test", "b.test:443"]]
    wider = [True, ["b.test"], ["a.test"], ["x.a.test:22"], ["*.b.test:443"]]
    assert [each for each in narrower + wider if opens_more(each, outer)] == wider
    assert opens_more([], False) and not opens_more(outer, True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sandbox": {"network": ["x.a.test"]}}, None),
        ({"sandbox": {"network": ["b.test"]}}, "would open the network"),
        ({"env": {"ANTHROPIC_BASE_URL": "https://b.test"}}, "could add a host"),
    ],
)
def test_a_used_file_may_only_narrow_the_list(project, keys, message):
    project.write("used.yaml", {**keys, "nodes": {"a": {"agent": "claude", "prompt": "Hi."}}})
    project.write("flow.yaml", {"sandbox": {"network": ["*.a.test"]}, "nodes": {"it": {"uses": "used.yaml"}}})
    ran = project.sandrun("validate", "flow.yaml").exits(2 if message else 0)
    assert message in ran.err if message else "cannot reach" not in ran.err


_PI = {".pi/agent/models.json": json.dumps({"providers": {"own": {"baseUrl": "http://pi.test:81/v1"}}})}
_OPENCODE = '{// a\n"provider": {"own": {"options": {"baseURL": "https://{env:WHERE}/v1"}, /**/}}, "model": "own/m"}'
_LOGINS = {
    ".claude/.credentials.json": '{"claudeAiOauth": {"refreshToken": "r"}}',
    ".codex/auth.json": '{"tokens": {"refresh_token": "r"}}',
    ".pi/agent/auth.json": '{"anthropic": {"type": "oauth"}}',
    ".local/share/opencode/auth.json": '{"openai": {"type": "oauth"}}',
}
_CODEX = 'model_provider = "b"\n[model_providers]\na.base_url = "https://a.test"\nb.base_url = "https://b.test"'


@pytest.mark.parametrize(
    ("cli", "env", "files", "model", "hosts"),
    [
        ("claude", {}, {".claude/settings.json": "broken"}, None, "api.anthropic.com:443 platform.claude.com:443"),
        ("claude", {}, {".claude/settings.json": "[" * 5000}, None, "api.anthropic.com:443 platform.claude.com:443"),
        ("claude", {"ANTHROPIC_BASE_URL": "https://me:pw@a.test/x"}, {}, None, "a.test:443"),
        ("claude", {"ANTHROPIC_BASE_URL": "https://*.a.test"}, {}, None, ""),
        ("codex", {}, {".codex/config.toml": _CODEX}, None, "b.test:443"),
        ("codex", {}, {}, None, "api.openai.com:443 chatgpt.com:443 auth.openai.com:443"),
        ("gemini", {}, {".gemini/.env": "GOOGLE_GEMINI_BASE_URL='http://g.test'\n"}, None, "g.test:80"),
        ("copilot", {"COPILOT_PROVIDER_BASE_URL": "http://[::1]:9/v1"}, {}, None, "[::1]:9"),
        ("copilot", {"GH_HOST": "a.test"}, {}, None, "a.test:443 api.a.test:443 copilot-api.a.test:443"),
        ("claude", {"ANTHROPIC_BASE_URL": "https://a.test"}, _LOGINS, None, "a.test:443 platform.claude.com:443"),
        ("codex", {"OPENAI_BASE_URL": "https://a.test"}, _LOGINS, None, "a.test:443 auth.openai.com:443"),
        ("pi", {}, _LOGINS, "anthropic/m", "api.anthropic.com:443 platform.claude.com:443"),
        ("pi", {}, {}, "anthropic/m", "api.anthropic.com:443"),
        ("opencode", {}, _LOGINS, "openai/m", "api.openai.com:443 chatgpt.com:443 auth.openai.com:443"),
        ("pi", {}, _PI, "groq/m", "api.groq.com:443"),
        ("pi", {"XAI_API_KEY": "k"}, _PI, "bare", "api.x.ai:443 pi.test:81"),
        ("opencode", {"WHERE": "o.test"}, {".config/opencode/opencode.jsonc": _OPENCODE}, None, "o.test:443"),
    ],
)
def test_each_cli_gets_the_host_of_its_api(tmp_path, cli, env, files, model, hosts):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    env = {"HOME": str(tmp_path), **env}
    sandbox = with_api_hosts(Sandbox(Bubblewrap(), hosts=()), cli, CLIS[cli].cli_home(env), env, model)
    assert sandbox.hosts == tuple(hosts.split())


def test_settings_that_the_sandbox_can_write_add_no_host(tmp_path: Path):
    (tmp_path / "config.toml").write_text(_CODEX)
    env = {"CODEX_HOME": str(tmp_path)}
    sandbox = Sandbox(Bubblewrap(), tuple(bind_mounts(tmp_path, writable=True)), hosts=())
    assert "b.test:443" not in with_api_hosts(sandbox, "codex", CLIS["codex"].cli_home(env), env, None).hosts

"""The real CLIs behind a list of hosts."""

import sys

import pytest

from tests.support import mock_model, small_network
from tests.support.real_clis import DUMMY_KEY, URL

pytestmark = [pytest.mark.usefixtures("bubblewrap"), pytest.mark.slow]


def run_behind(cli, hosts, mounts=()):
    rights = {"args": ["--allowedTools=Bash"]} if cli.name == "claude" else {"permissions": "full"}
    nodes = {"ask": {"agent": cli.name, "prompt": "Fetch.", **rights}}
    sandbox = {"network": [*hosts, "allowed.test:8080", "127.0.0.2:8080"], "mounts": list(mounts)}
    cli.project.write("flow.yaml", {"sandbox": sandbox, "env": {"MOCK_API_KEY": DUMMY_KEY}, "nodes": nodes})
    turns = [cli.shell_turn("curl -sS http://allowed.test:8080/tool http://other.test:8080/"), {"text": "Done."}]
    command = ["--mount", sys.executable, small_network.__file__, "sandrun", "run", "flow.yaml", "--json"]
    ran = cli.project.finish(cli.start(turns, *command, program="unshare")).exits(0)
    assert ran.nodes["ask"]["output"] == "Done."
    assert (cli.project.side / "served").read_text() == "127.0.0.2:8080 allowed.test:8080 /tool\n"
    assert "other.test:8080, for ask: it is not listed" in ran.err


def test_it_reaches_its_own_api_unlisted_and_its_tools_only_the_list(cli):
    run_behind(cli, [])


def test_it_reaches_a_named_api_through_the_proxy(cli):
    named = f"http://model.test:{mock_model.PORT}"
    cli.env = {name: value.replace(URL, named) for name, value in cli.env.items()}
    for file in filter(lambda each: each.is_file(), cli.home.rglob("*")):
        file.write_text(file.read_text().replace(URL, named))
    # Its address is open inside too. With no such name there, only the proxy can lead to it.
    cli.project.write("hosts", "127.0.0.1 localhost\n")
    run_behind(cli, [f"127.0.0.1:{mock_model.PORT}"], [{"path": "hosts", "target": "/etc/hosts"}])

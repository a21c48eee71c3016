"""What each real CLI's tools print of a private key and a `.env` does not reach the report."""

import html
import random
import textwrap
from base64 import b64encode

import pytest

from tests.support.agents import one_agent

BODY = textwrap.wrap(b64encode(random.Random(1).randbytes(301)).decode(), 64)
VALUES = ["q8Zr2mX7vK4pLd93", "Hn4Tc81ysWb06eJu"]
FILES = {
    "conf/deploy.pem": "\n".join(["-----BEGIN RSA PRIVATE KEY-----", *BODY, "-----END RSA PRIVATE KEY-----", ""]),
    # OpenCode itself refuses to read a file whose name ends in `.env`.
    "conf/dotenv": f'DEBUG=true\nSHOP_API_KEY={VALUES[0]}\nDB_PASSWORD="{VALUES[1]}"\nREGION=far-away\n',
}


def reading(cli, path):
    if cli.name == "codex":  # It has only its shell.
        return cli.shell_turn(f"nl -ba {path}")
    name, key = {
        "claude": ("Read", "file_path"),
        "pi": ("read", "path"),
        "opencode": ("read", "path" if cli.release == "opencode-2" else "filePath"),
        "gemini": ("read_file", "file_path"),
        "copilot": ("view", "path"),
    }[cli.name]
    return {"tool": [name, {key: str(path)}]}


def searching(cli, folder):
    if cli.name == "gemini":
        return {"tool": ["grep_search", {"pattern": ".", "dir_path": str(folder)}]}
    if cli.name == "copilot":
        return {"tool": ["grep", {"pattern": ".", "paths": str(folder), "output_mode": "content", "-n": True}]}
    if cli.name in ("claude", "codex"):  # They search through their shell.
        return cli.shell_turn(f"grep -rn . {folder}")
    return {"tool": ["grep", {"pattern": ".", "path": str(folder)}]}


@pytest.mark.slow
def test_a_key_and_a_dotenv_that_were_read_and_searched_are_masked(cli, repo):
    for name, text in FILES.items():
        repo.write(name, text)
    repo.commit()
    turns = [*(reading(cli, repo.dir / name) for name in FILES), searching(cli, repo.dir / "conf"), {"text": "Seen."}]
    cli.run(turns, one_agent(permissions="read-only")).exits(0)
    secrets = [text[-12:] for text in (*BODY, *VALUES)]
    # The model got each line twice, so both tools worked.
    assert all(cli.requests[-1].count(secret) >= 2 for secret in secrets)
    page = html.unescape(repo.sandrun("report", "last", "-o", "-").exits(0).out)
    assert [secret for secret in secrets if secret in page] == []
    if cli.name != "gemini":  # Its stream leaves these results out.
        assert page.count("REGION=far-away") == page.count("SHOP_API_KEY=***[secret:guessed]") == 2

"""The real agent CLIs, each with a scratch HOME and a dummy key, cut off from all but the mock model."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.support import mock_model
from tests.support.containers import AGENTS_IMAGE, require_image
from tests.support.terminal import Terminal

URL = f"http://127.0.0.1:{mock_model.PORT}"
DUMMY_KEY = "dummy-key-0123456789"
UNSHARE = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]

NEWER = {"pi-1": "pi", "opencode-2": "opencode"}
"""The packages that took over a program's name. They lie apart, with the Node that they need."""

_PRICES = {"input": 3, "output": 15}
_SETTINGS = {
    ".codex/config.toml": f"""
        model = "gpt-5.5"
        model_provider = "mock"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        otel.metrics_exporter = "none"
        features.plugins = false
        features.apps = false
        model_providers.mock = {{name = "m", base_url = "{URL}/v1", env_key = "MOCK_API_KEY", wire_api = "responses"}}
    """,
    ".pi/agent/models.json": {
        "providers": {
            "mock": {
                "baseUrl": f"{URL}/v1",
                "api": "openai-completions",
                "apiKey": DUMMY_KEY,
                "models": [
                    {"id": name, "cost": {**_PRICES, "cacheRead": 0, "cacheWrite": 0}} for name in ("one", "two")
                ],
            }
        }
    },
    ".pi/agent/settings.json": {"defaultProvider": "mock", "defaultModel": "one"},
    ".config/opencode/opencode.json": {
        "autoupdate": False,
        "share": "disabled",
        "model": "mock/one",
        "enabled_providers": ["mock"],
        "provider": {
            "mock": {
                "npm": "@ai-sdk/openai-compatible",
                "options": {"baseURL": f"{URL}/v1", "apiKey": DUMMY_KEY},
                "models": {
                    name: {"cost": _PRICES, "limit": {"context": 10**6, "output": 8000}} for name in ("one", "two")
                },
            }
        },
    },
    ".gemini/settings.json": {
        "model": {"name": "gemini-2.5-pro"},
        "security": {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": False}},
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    },
}
_VARIABLES = {
    "claude": f"ANTHROPIC_BASE_URL={URL} ANTHROPIC_API_KEY={DUMMY_KEY} ANTHROPIC_MODEL=sonnet DISABLE_AUTOUPDATER=1 "
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 DISABLE_TELEMETRY=1 DISABLE_ERROR_REPORTING=1",
    "codex": f"MOCK_API_KEY={DUMMY_KEY}",
    "pi": "PI_OFFLINE=1 PI_TELEMETRY=0 PI_SKIP_VERSION_CHECK=1",
    "opencode": "OPENCODE_DISABLE_AUTOUPDATE=1 OPENCODE_DISABLE_MODELS_FETCH=1 OPENCODE_DISABLE_LSP_DOWNLOAD=1 "
    f"OPENCODE_DISABLE_DEFAULT_PLUGINS=1 npm_config_offline=true npm_config_registry={URL}/npm/",
    "gemini": f"GEMINI_API_KEY={DUMMY_KEY} GOOGLE_GEMINI_BASE_URL={URL} GEMINI_TELEMETRY_ENABLED=false",
    "copilot": f"COPILOT_OFFLINE=true COPILOT_AUTO_UPDATE=false COPILOT_PROVIDER_BASE_URL={URL}/v1 "
    f"COPILOT_PROVIDER_API_KEY={DUMMY_KEY} COPILOT_MODEL=gpt-4.1",
}


@cache
def can_unshare(*flags):
    argv = [*UNSHARE, *flags, "true"]
    return bool(shutil.which("unshare")) and subprocess.run(argv, capture_output=True).returncode == 0


class RealCli:
    unshare = UNSHARE

    def __init__(self, project, release):
        self.release, name = release, NEWER.get(release, release)
        self.project, self.name = project, name
        path = self._search_path()
        self.home = Path(project.env["HOME"])
        for file, content in _SETTINGS.items():
            (self.home / file).parent.mkdir(parents=True, exist_ok=True)
            (self.home / file).write_text(content if isinstance(content, str) else json.dumps(content))
        (project.root / "tmp").mkdir()
        self.env = {
            **dict(pair.split("=", 1) for pair in _VARIABLES[name].split()),
            "PATH": path,
            "TMPDIR": str(project.root / "tmp"),
            "SHELL": "/bin/bash",
        }

    def _search_path(self):
        variable = "SANDRUN_TEST_NEWER_CLIS" if self.release in NEWER else "SANDRUN_TEST_CLIS"
        folder = os.environ.get(variable, "")
        if not folder or not shutil.which(self.name, path=folder):
            pytest.skip(f"the real CLIs are not in ${variable}; .ci/run installs them and sets it")
        if not can_unshare():
            pytest.skip("a real CLI runs only in a network namespace, and `unshare --net` does not work here")
        return os.pathsep.join([folder, self.project.env["PATH"]])

    def _beside_mock(self, turns):
        script, log = self.project.side / "turns.json", self.project.side / "requests.jsonl"
        script.write_text(json.dumps(turns))
        for file in (log, log.with_name("answers")):
            file.write_text("")
        return [*self.unshare, sys.executable, mock_model.__file__, str(script), str(log)]

    def start(self, turns, *arguments, program="sandrun"):
        return self.project.start(*self._beside_mock(turns), program, *arguments, env=self.env)

    def on_terminal(self, turns, *arguments):
        script = f"exec {shlex.join([*self._beside_mock(turns), 'sandrun', *arguments])}"
        return Terminal(self.project, script, columns=120, lines=50, env=self.env, replies=True)

    def sandrun(self, turns, *arguments):
        return self.project.finish(self.start(turns, *arguments))

    def run(self, turns, workflow, *flags):
        self.project.write("flow.yaml", workflow)
        return self.sandrun(turns, "run", "flow.yaml", "--json", "--agent", self.name, *flags)

    @property
    def requests(self):
        """The body of each request that the model got in the last run."""
        return (self.project.side / "requests.jsonl").read_text().splitlines()

    @property
    def answers(self):
        """The time and the status of each answer in the last run."""
        lines = (self.project.side / "answers").read_text().splitlines()
        return [(float(at), int(status)) for at, status in map(str.split, lines)]

    @property
    def keys(self):
        """What each request gave as its credentials."""
        return (self.project.side / "keys").read_text().splitlines()

    def shell_turn(self, command):
        name = {"claude": "Bash", "codex": "exec_command", "gemini": "run_shell_command"}.get(self.name, "bash")
        if self.release == "opencode-2":
            return {"tool": ["shell", {"command": command}]}
        arguments = {"cmd": command} if self.name == "codex" else {"command": command, "description": "a test"}
        return {"tool": [name, arguments]}

    def write_turn(self, path, line):
        if self.name == "codex":
            return self.shell_turn(
                f"apply_patch <<'EOF'\n*** Begin Patch\n*** Add File: {path}\n+{line}\n*** End Patch\nEOF"
            )
        name, path_key, text_key = {
            "claude": ("Write", "file_path", "content"),
            "pi": ("write", "path", "content"),
            "opencode": ("write", "path" if self.release == "opencode-2" else "filePath", "content"),
            "gemini": ("write_file", "file_path", "content"),
            "copilot": ("create", "path", "file_text"),
        }[self.name]
        return {"tool": [name, {path_key: str(path), text_key: f"{line}\n"}]}


class CliInImage(RealCli):
    """A CLI that only the image has.

    Rootless Podman cannot start under another user namespace than its own. So the mock's network namespace is made
    inside Podman's, and the project's `podman` joins it.
    """

    def _search_path(self):
        require_image(AGENTS_IMAGE)
        return self.project.env["PATH"]

    @property
    def unshare(self):
        return [shutil.which("podman"), "unshare", "unshare", "--net"]

    def sandrun(self, turns, *arguments):
        mock = self.project.start(*self._beside_mock(turns), "sh", "-c", "echo $$; cat", stdin=subprocess.PIPE)
        pid, podman = int(mock.stdout.readline()), shutil.which("podman")
        self.project.program("podman", f'exec {podman} unshare nsenter --net=/proc/{pid}/ns/net {podman} "$@"')
        try:
            return self.project.sandrun(*arguments, env=self.env)
        finally:
            self.project.finish(mock)

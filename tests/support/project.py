"""A scratch folder in which tests use the `sandrun` program as a user would."""

import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from tests.support.forked import can_fork, run_forked

ROOT = Path(__file__).resolve().parents[2]
WORKFLOWS = ROOT / "workflows"
FIXTURES = ROOT / "tests" / "fixtures"
SCRIPTS = Path(sys.executable).parent
CLIS = ("claude", "codex", "pi", "opencode", "gemini", "copilot")
PATIENCE = 120
"""Only so that a hang ends as a failure; nothing is timed against it."""


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def error(self):
        return self.json["error"]

    @property
    def output(self):
        return self.json["output"]

    @property
    def nodes(self):
        return self.json["nodes"]

    @property
    def statuses(self):
        return {name: node["status"] for name, node in self.nodes.items()}

    def exits(self, code):
        assert self.code == code, f"exit {self.code}\n{self.err[-4000:]}\n{self.out[-2000:]}"
        assert "Traceback" not in self.err, self.err
        return self


def wait_for(condition, explain=lambda: "the condition never came true"):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.005)
    return found


def whole_lines(path):
    """The finished lines of a file that may still be being written, or not be there yet."""
    with suppress(FileNotFoundError):
        return [line.decode() for line in path.read_bytes().split(b"\n")[:-1]]
    return []


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Project:
    def __init__(self, root):
        self.root = root.resolve()
        self.dir, self.home, self.bin, self.side = (self.root / name for name in ("work", "records", "bin", "side"))
        for folder in (self.dir, self.bin, self.side, self.root / "user"):
            folder.mkdir()
        self.env = {
            "PATH": os.pathsep.join([str(self.bin), str(SCRIPTS), os.environ["PATH"]]),
            "HOME": str(self.root / "user"),
            "LANG": "C.UTF-8",
            "SANDRUN_HOME": str(self.home),
            # Outside the tree, for the marks and switches that tests share with nodes.
            "SIDE": str(self.side),
            # No test may reach the machine's own Docker engine.
            "DOCKER_HOST": f"unix://{self.root}/no-engine",
            "GIT_CONFIG_NOSYSTEM": "1",
            **{f"GIT_{role}_NAME": "sandrun tests" for role in ("AUTHOR", "COMMITTER")},
            **{f"GIT_{role}_EMAIL": "tests@example.invalid" for role in ("AUTHOR", "COMMITTER")},
        }
        self._started = []
        for cli in CLIS:
            self.program(cli, "echo 'a test may not reach an installed agent CLI' >&2; exit 99")
        self.program("mark", 'echo "$*" >> "$SIDE/marks"')
        self.program("switch", 'test -e "$SIDE/$1"')
        self.program("await", 'until test -e "$SIDE/$1"; do sleep 0.01; done')

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()

    def write(self, name, text):
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            textwrap.dedent(text).lstrip("\n") if isinstance(text, str) else yaml.safe_dump(text, sort_keys=False)
        )
        return path

    def edit(self, old, new, name="flow.yaml"):
        text = (self.dir / name).read_text()
        assert old in text
        (self.dir / name).write_text(text.replace(old, new))

    def program(self, name, script, interpreter="/usr/bin/env bash"):
        path = self.bin / name
        path.write_text(f"#!{interpreter}\n{textwrap.dedent(script)}\n")
        path.chmod(0o755)

    def python_program(self, name, script):
        self.program(name, "import json, os, sys, time\n" + textwrap.dedent(script), f"{sys.executable} -uS")

    @property
    def marks(self):
        """What nodes have passed to `mark`, in order."""
        return whole_lines(self.side / "marks")

    def take_marks(self):
        marks = self.marks
        (self.side / "marks").unlink(missing_ok=True)
        return marks

    def flip(self, name):
        """Make `switch NAME` succeed and `await NAME` return."""
        (self.side / name).touch()

    def start(self, *argv, env=None, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {**streams, "cwd": self.dir, "env": {**self.env, **(env or {})}, **options}
        self._started.append(subprocess.Popen([str(word) for word in argv], **options))
        return self._started[-1]

    def finish(self, process):
        out, err = process.communicate(timeout=PATIENCE)
        return Ran(process.returncode, (out or b"").decode(errors="replace"), (err or b"").decode(errors="replace"))

    def command(self, *argv, **options):
        return self.finish(self.start(*argv, **options))

    def sandrun(self, *arguments, **options):
        whole = {"cwd": self.dir, **options, "env": {**self.env, **(options.get("env") or {})}}
        if not can_fork(whole):
            return self.command("sandrun", *arguments, **options)
        code, out, err = run_forked(list(map(str, arguments)), whole["cwd"], whole["env"], PATIENCE)
        return Ran(code, out.decode(errors="replace"), err.decode(errors="replace"))

    def shell(self, script, **options):
        return self.command("bash", "-c", script, **options)

    def run(self, workflow, *flags, **options):
        self.write("flow.yaml", workflow)
        return self.sandrun("run", "flow.yaml", "--json", *flags, **options)

    def start_run(self, workflow, *flags, **options):
        """Write `workflow` as flow.yaml and run it with --json."""
        self.write("flow.yaml", workflow)
        return self.start("sandrun", "run", "flow.yaml", "--json", *flags, **options)

    def resume(self, *flags, **options):
        return self.sandrun("resume", "last", "--json", *flags, **options)

    def git(self, *arguments):
        return self.command("git", *arguments).exits(0).out

    def init_git(self):
        self.git("init", "--quiet", "--initial-branch=main")
        self.write(".gitignore", "flow.yaml\n")
        self.write("tracked.txt", "original\n")
        self.commit()

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", "A change")

    @property
    def run_folders(self):
        return sorted((self.home / "runs").glob("[!.]*"))

    def events(self, folder=None):
        (folder,) = [folder] if folder else self.run_folders
        return [json.loads(line) for line in whole_lines(folder / "events.jsonl")]

    def everything_recorded(self):
        contents = []
        for folder, _, names in os.walk(self.home):
            for path in filter(Path.is_file, (Path(folder, name) for name in names)):
                with suppress(FileNotFoundError):  # A live run renames and removes files.
                    contents.append(path.read_bytes())
        return b"\n".join(contents).decode(errors="replace")

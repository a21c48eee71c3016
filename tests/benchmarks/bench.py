"""A scratch repository and HOME in which the contenders run one scripted `claude`, and ways to measure them."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

HERE = Path(__file__).resolve().parent
SANDCASTLE = "@ai-hero/sandcastle@0.13"
MIB = 1024 * 1024


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_mib: float


@dataclass(frozen=True)
class Row:
    case: str
    figures: str
    result: float
    target: float
    unit: str


class Bench:
    def __init__(self, root, rounds):
        self.root, self.rounds = root, rounds
        self.repo, self.records = root / "repo", root / "records"
        for folder in ("repo", "home", "bin"):
            (root / folder).mkdir()
        shutil.copy(HERE / "claude", root / "bin")
        self.env = {
            "PATH": os.pathsep.join([str(root / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
            # Sandcastle writes to the global git config.
            "HOME": str(root / "home"),
            "LANG": "C.UTF-8",
            "TERM": "xterm",
            "SANDRUN_HOME": str(self.records),
            "BENCHMARK_API_KEY": "a-secret-so-that-masking-has-work",
        }
        (self.repo / ".gitignore").write_text(".sandcastle\n")
        identity = "git config --global user.name bench; git config --global user.email bench@example.invalid"
        self.run(["sh", "-ec", f"{identity}; git init -q; git add .; git commit -qm first"])

    def start(self, argv, env=None, **options):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        env = {**self.env, **(env or {})}
        return subprocess.Popen(list(map(str, argv)), **{"cwd": self.repo, "env": env, **streams, **options})

    def run(self, argv, code=0, env=None, **options):
        with (self.root / "stderr").open("w+") as stderr:
            began = time.perf_counter()
            process = self.start(argv, env, stderr=stderr, **options)
            _, status, usage = os.wait4(process.pid, 0)
            seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
            stderr.seek(0)
            assert process.returncode == code, f"{argv} exited {process.returncode}:\n{stderr.read()[-2000:]}"
        return Measured(seconds, usage.ru_maxrss / 1024)

    def medians(self, *contenders, rounds=None):
        """They take turns, so that a slow spell of the machine falls on all. Each gives its seconds."""
        laps = [[contender() for contender in contenders] for _ in range(rounds or self.rounds)]
        return [statistics.median(column) for column in zip(*laps, strict=True)]

    def timed(self, argv, **options):
        return lambda: self.run(argv, **options).seconds

    def workflow(self, name, nodes, **keys):
        file = self.root / f"{name}.yaml"
        file.write_text(json.dumps({"defaults": {"agent": "claude"}, **keys, "nodes": nodes}, indent=1))
        return file

    def sandrun(self, name, nodes, **keys):
        return ["sandrun", "run", self.workflow(name, nodes, **keys)]

    def sandcastle(self, order, count, prompt):
        return ["node", self._sandcastle_script, order, count, prompt]

    @cached_property
    def _sandcastle_script(self):
        folder = self.root / "sandcastle"
        subprocess.run(["npm", "install", "--silent", "--prefix", folder, SANDCASTLE], check=True)
        return shutil.copy(HERE / "sandcastle.mjs", folder)

    def forget_runs(self):
        shutil.rmtree(self.records, ignore_errors=True)

"""Makes a case from a recorded run. What was masked in the record stays masked."""

import json
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml

from sandrun.errors import ErrorInfo, UsageError
from sandrun.events import AttemptFinished, AttemptStarted, Event, NodeFinished, NodeStarted, Notice, Stored
from sandrun.execution_id import ExecutionId, Round
from sandrun.records.files import read_given, read_value
from sandrun.records.store import RunFolder
from sandrun.testing.models import ERROR_TYPES
from sandrun.text import from_bytes
from sandrun.workflow.templates import is_template

_STUBBED = ("agent", "run", "http", "ask")
_TIMEOUTS = ("NodeTimeoutError", "RunTimeoutError")
_PLACEHOLDER_SECRET = "not-the-real-secret"


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        """Quoted wherever sandrun would read it as data, which PyYAML does not know for `1e3`."""
        text = text.encode(errors="replace").decode()
        style = "|" if "\n" in text else "'" if re.match(r"(?i)[-\d]|(true|false|null)$", text) else None
        return yaml.ScalarNode("tag:yaml.org,2002:str", text, style=style)


_Dumper.add_representer(str, _Dumper.represent_text)


def case_from(folder: RunFolder) -> str:
    """The text of a test file."""
    return _Recorded(folder).as_yaml()


class _Recorded:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._ends: dict[str, NodeFinished] = {}
        self._earlier_passes: dict[str, list[NodeFinished]] = defaultdict(list)
        """By path, those of a check that ran again in the same attempt."""
        self._work_done: set[str] = set()
        """The paths whose own work has ended in this attempt, ahead of their check or landing."""
        self._checked: set[str] = set()
        """The checks that have ended in this attempt."""
        self._handed_over: dict[str, list[str]] = defaultdict(list)
        """By path, the kind of failure of each agent of a list that another took over from."""
        self._started: dict[str, NodeStarted] = {}
        self._state = folder.read(self._apply)
        if self._state.status not in ("succeeded", "failed", "waiting"):
            raise UsageError(f"run {folder.id} is {self._state.status}, so it has no ending that a case could expect")
        self._attempt = self._state.attempts[-1]
        assert self._attempt.finished
        self._ending: AttemptFinished = self._attempt.finished

    def _apply(self, event: Event) -> None:
        """A later attempt's execution replaces an earlier one's, unless it only reuses it."""
        if isinstance(event, AttemptStarted):
            self._work_done, self._checked = set(), set()
        elif isinstance(event, NodeStarted) and event.folder and event.path not in self._started:
            self._started[event.path] = event
            self._handed_over.pop(event.path, None)
        elif isinstance(event, Notice) and event.path:
            if found := re.match(r"\S+ failed \((\w+)\), and (\S+ takes over|no other)", event.message):
                self._handed_over[event.path] += [found[1]] * (found[2] != "no other")
        elif isinstance(event, NodeFinished) and event.kind in _STUBBED and event.status != "skipped":
            self._started.pop(event.path, None)
            self._note_end(event)

    def _note_end(self, end: NodeFinished) -> None:
        if end.path in self._work_done:
            return  # How its check or landing went is no part of its own call.
        if end.is_provisional:
            self._work_done.add(end.path)
        if end.path in self._checked:
            self._earlier_passes[end.path].append(self._ends[end.path])
        elif end.section == "check":
            self._checked.add(end.path)
            self._earlier_passes.pop(end.path, None)
        if not (end.reused and end.path in self._ends):
            self._ends[end.path] = end

    def as_yaml(self) -> str:
        started = self._attempt.started
        case = {
            "inputs": {
                **{name: value for name, value in started.inputs.items() if value is not None},
                **dict.fromkeys(started.secret_inputs, _PLACEHOLDER_SECRET),
            },
            "agent": started.agent,
            "keep_going": started.keep_going,
            # Its `on_error` may have applied only because it had failed before.
            "last_attempt": started.attempt > 1 and bool(self._attempt.handled_failures),
            "stubs": self._stubs(),
            "expect": self._expected(),
        }
        cases = {"cases": {f"as run {self._folder.id}": _without_empty(case)}}
        return yaml.dump(cases, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)

    def _stubs(self) -> dict[str, Any]:
        """Rounds make a list. An item's stub is under its path, so that the items still run side by side."""
        calls: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for path, end in self._ends.items():
            if end.node not in self._attempt.started.nodes:
                continue  # It was taken out of the file before the last attempt.
            before: list[dict[str, Any]] = [{"error": {"kind": kind}} for kind in self._handed_over[path]]
            before += map(self._stub, self._earlier_passes[path])
            calls[path if ExecutionId.parse(path).items else end.node] += [*before, self._stub(end)]
        return {name: stubs if stubs[1:] else stubs[0] for name, stubs in calls.items()}

    def _stub(self, end: NodeFinished) -> dict[str, Any]:
        usage, stub = self._state.usage_of(end.path), dict[str, Any]()
        answer = self._folder.path / str(end.folder) / "answer.txt"
        if end.status in ("cancelled", "waiting"):
            error = self._ending.error
            is_timeout = end.status == "cancelled" and error and error.type in _TIMEOUTS
            return {"error": error.type} if error and is_timeout else {"unfinished": True}
        if end.kind == "run":
            stub = _without_empty({"stdout": self._value(end.stdout), "stderr": self._value(end.stderr)})
            stub |= {"exit_code": end.exit_code} if end.exit_code else {}
        elif end.status == "succeeded":
            stub = {"output": self._value(end.output_file or end.output)}
            if end.kind == "agent" and self._was_json_text(end, stub["output"]):
                stub["output"] = json.dumps(stub["output"])
        elif end.error and end.error.type == "OutputError" and answer.exists():
            stub = {"output": from_bytes(answer.read_bytes())}
        if end.error and "output" not in stub and not (end.kind == "run" and end.exit_code):
            stub["error"] = _without_empty({**_named(end.error), "message": end.error.message})
        spent = _without_empty({"tokens": usage.tokens, "usd": usage.usd})
        return stub | _without_empty({"files": self._files(end), "usage": spent})

    def _was_json_text(self, end: NodeFinished, output: Any) -> bool:
        """An agent's answer that `output_schema` made into a string or null."""
        asks_for_json = "that fits this JSON Schema:" in read_given(self._folder.path, end.folder).get("prompt", "")
        return asks_for_json and (output is None or isinstance(output, str))

    def _files(self, end: NodeFinished) -> dict[str, str | None]:
        """The record knows which files changed, but not their text."""
        cwd = read_given(self._folder.path, end.folder).get("cwd", self._state.created.directory)
        expected = (re.sub(r"\[(.)\]", r"\1", re.sub(r"(?<!\[)[*?]+", "x", each)) for each in end.expected_files)
        changed = (os.path.join(each.repository, each.path) for each in (end.changes))
        files: dict[str, str | None] = {}
        for path in map(Path, (*expected, *changed)):
            if is_template(str(path)):
                continue
            if path.is_relative_to(self._folder.artifacts):
                files[f"{{{{ run.artifacts }}}}/{path.relative_to(self._folder.artifacts)}"] = f"from {end.path}"
            elif path.is_relative_to(cwd):
                files[str(path.relative_to(cwd))] = f"from {end.path}"
        return files

    def _expected(self) -> dict[str, Any]:
        ending, nodes = self._ending, dict[str, Any]()
        expect: dict[str, Any] = {"status": ending.status}
        output = self._value(ending.output_file or ending.output)
        if ending.status == "succeeded" and output is not None and not self._is_particular(json.dumps(output)):
            expect["output"] = {"equals": output} if isinstance(output, dict) else output
        states = list(self._state.nodes(self._attempt))
        failed = [end for end in self._ends.values() if end.status == "failed" and not end.handled]
        failed = [end for end in failed if not _ends_only_its_round(end)]
        if ending.error and failed[1:]:
            # The run's error is that of the first to fail, and stubs take no time.
            nodes = {node.id: "failed" for node in states if node.status == "failed"}
        elif error := ending.error:
            expect["error"] = _without_empty({**_named(error), "node": error.type not in _TIMEOUTS and error.node})
        for node in states:
            if node.main and node.main.finished and node.main.finished.handled:
                nodes[node.id] = {"handled": node.main.finished.handled}
        return expect | _without_empty({"nodes": nodes})

    def _is_particular(self, text: str) -> bool:
        """To that run: it holds a mask, the run's id or a commit's."""
        return self._folder.id in text or bool(re.search(r"\*\*\*\[secret:|\b[0-9a-f]{40}\b", text))

    def _value(self, recorded: Any) -> Any:
        return read_value(self._folder.path, recorded) if isinstance(recorded, Stored) else recorded


def _ends_only_its_round(end: NodeFinished) -> bool:
    return end.section == "check" and any(isinstance(step, Round) for step in ExecutionId.parse(end.path).steps)


def _named(error: ErrorInfo) -> dict[str, Any]:
    return {"type": error.type if error.type in ERROR_TYPES else None, "kind": error.kind}


def _without_empty(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value}

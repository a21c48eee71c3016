"""`sandrun test --from-run`: makes a case that replays a recorded run. What was masked in the record stays masked."""

import json
import re
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from sandrun.errors import ErrorInfo, UsageError
from sandrun.event_values import Stored
from sandrun.events import AttemptFinished, AttemptStarted, Event, NodeFinished, NodeStarted, Notice
from sandrun.execution_id import ExecutionId, Round
from sandrun.masking import MASK_OPENING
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
        """Quotes any text that sandrun would read as data. PyYAML alone would leave `1e3` bare."""
        text = text.encode(errors="replace").decode()
        style = None
        if "\n" in text:
            style = "|"
        elif re.match(r"(?i)[-\d]|(true|false|null)$", text):
            style = "'"
        return yaml.ScalarNode("tag:yaml.org,2002:str", text, style=style)


_Dumper.add_representer(str, _Dumper.represent_text)


def case_from(folder: RunFolder) -> str:
    """Returns the text of a test file with one case."""
    return _Recorded(folder).as_yaml()


class _Recorded:
    """The last call of each of a run's executions, over all its attempts."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._ends: dict[str, NodeFinished] = {}
        self._earlier_passes: dict[str, list[NodeFinished]] = defaultdict(list)
        """The earlier ends of each check that ran again in the same attempt, by path."""
        self._work_done: set[str] = set()
        """The paths whose own work has ended in this attempt, ahead of their check or landing."""
        self._checked: set[str] = set()
        """The checks that have ended in this attempt."""
        self._handed_over: dict[str, list[str]] = defaultdict(list)
        """For each path with a list of agents, the kinds of the failures after which the next agent took over."""
        self._running: set[str] = set()
        self._state = folder.read(self._apply)
        if self._state.status not in ("succeeded", "failed", "waiting"):
            raise UsageError(f"run {folder.id} is {self._state.status}, so it has no ending that a case could expect")
        self._attempt = self._state.attempts[-1]
        assert self._attempt.finished
        self._ending: AttemptFinished = self._attempt.finished

    def _apply(self, event: Event) -> None:
        if isinstance(event, AttemptStarted):
            self._work_done.clear()
            self._checked.clear()
        elif isinstance(event, NodeStarted) and event.folder and event.path not in self._running:
            self._running.add(event.path)
            self._handed_over.pop(event.path, None)
        elif isinstance(event, Notice) and event.path:
            handover = re.match(r"\S+ failed \((\w+)\), and \S+ takes over", event.message)
            if handover:
                self._handed_over[event.path].append(handover[1])
        elif isinstance(event, NodeFinished) and event.kind in _STUBBED and event.status != "skipped":
            self._running.discard(event.path)
            self._add_end(event)

    def _add_end(self, end: NodeFinished) -> None:
        """Keeps this as the path's last call, unless it only reuses an earlier one.

        If a check runs again within one attempt, its earlier ends are kept too.
        """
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
        inputs = {name: value for name, value in started.inputs.items() if value is not None}
        inputs |= dict.fromkeys(started.secret_inputs, _PLACEHOLDER_SECRET)
        case = {
            "inputs": inputs,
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
            name = path if ExecutionId.parse(path).items else end.node
            calls[name] += [*before, self._stub(end)]
        return {name: stubs[0] if len(stubs) == 1 else stubs for name, stubs in calls.items()}

    def _stub(self, end: NodeFinished) -> dict[str, Any]:
        if end.status in ("cancelled", "waiting"):
            error = self._ending.error
            if end.status == "cancelled" and error and error.type in _TIMEOUTS:
                return {"error": error.type}
            return {"unfinished": True}
        stub = self._what_it_gave(end)
        # If the output or the exit code caused the error, it will do so again.
        if end.error and "output" not in stub and "exit_code" not in stub:
            stub["error"] = _without_empty({**_type_and_kind(end.error), "message": end.error.message})
        usage = self._state.usage_of(end.path)
        spent = _without_empty({"tokens": usage.tokens, "usd": usage.usd})
        return stub | _without_empty({"files": self._files(end), "usage": spent})

    def _what_it_gave(self, end: NodeFinished) -> dict[str, Any]:
        if end.kind == "run":
            streams = {"stdout": self._value(end.stdout), "stderr": self._value(end.stderr)}
            return _without_empty({**streams, "exit_code": end.exit_code})
        if end.status == "succeeded":
            output = self._value(end.output_file or end.output)
            if end.kind == "agent" and self._was_json_text(end, output):
                output = json.dumps(output)
            return {"output": output}
        answer = self._folder.path / str(end.folder) / "answer.txt"
        if end.error and end.error.type == "OutputError" and answer.exists():
            return {"output": from_bytes(answer.read_bytes())}
        return {}

    def _was_json_text(self, end: NodeFinished, output: Any) -> bool:
        """Tells whether `output_schema` parsed the answer into a string or null, which a stub must spell as JSON."""
        asks_for_json = "that fits this JSON Schema:" in read_given(self._folder.path, end.folder).get("prompt", "")
        return asks_for_json and (output is None or isinstance(output, str))

    def _files(self, end: NodeFinished) -> dict[str, str | None]:
        """Returns the files that a stub is to write or delete. The record lacks their text, so that is made up."""
        cwd = read_given(self._folder.path, end.folder).get("cwd", self._state.created.directory)
        expected = [Path(_a_match_of(pattern)) for pattern in end.expected_files]
        changed = [Path(each.repository, each.path) for each in end.changes]
        deleted = {Path(each.repository, each.path) for each in end.changes if each.after is None}
        files: dict[str, str | None] = {}
        for path in (*expected, *changed):
            if is_template(str(path)):
                continue
            text = None if path in deleted and path not in expected else f"from {end.path}"
            if path.is_relative_to(self._folder.artifacts):
                files[f"{{{{ run.artifacts }}}}/{path.relative_to(self._folder.artifacts)}"] = text
            elif path.is_relative_to(cwd):
                files[str(path.relative_to(cwd))] = text
        return files

    def _expected(self) -> dict[str, Any]:
        ending = self._ending
        expect: dict[str, Any] = {"status": ending.status}
        output = self._value(ending.output_file or ending.output)
        if ending.status == "succeeded" and output is not None and not self._is_unrepeatable(json.dumps(output)):
            if isinstance(output, dict):  # A bare mapping would be read as a matcher.
                output = {"equals": output}
            expect["output"] = output

        states = list(self._state.nodes(self._attempt))
        unhandled = [end for end in self._ends.values() if end.status == "failed" and not end.handled]
        failed = [end for end in unhandled if not _is_check_in_a_round(end)]
        nodes: dict[str, Any] = {}
        if ending.error and len(failed) > 1:
            # The run's error is that of the first node to fail, which may be another one with stubs that take no time.
            nodes = {node.id: "failed" for node in states if node.status == "failed"}
        elif ending.error:
            expect["error"] = _without_empty(_type_and_kind(ending.error))
            if ending.error.node and ending.error.type not in _TIMEOUTS:
                expect["error"]["node"] = ending.error.node
        for node in states:
            if node.main and node.main.finished and node.main.finished.handled:
                nodes[node.id] = {"handled": node.main.finished.handled}
        return expect | _without_empty({"nodes": nodes})

    def _is_unrepeatable(self, text: str) -> bool:
        """Returns whether a text holds a mask, the run's id or a commit's id, which no other run would give."""
        return self._folder.id in text or MASK_OPENING in text or bool(re.search(r"\b[0-9a-f]{40}\b", text))

    def _value(self, recorded: Any) -> Any:
        if isinstance(recorded, Stored):
            return read_value(self._folder.path, recorded)
        return recorded


def _a_match_of(pattern: str) -> str:
    """Makes up a path that a glob matches."""

    def a_character_for(wildcard: re.Match[str]) -> str:
        candidates = f"x0{wildcard[0]}"
        return next((each for each in candidates if fnmatchcase(each, wildcard[0])), "x")

    return re.sub(r"\*+|\?|\[.[^\]]*\]", a_character_for, pattern)


def _is_check_in_a_round(end: NodeFinished) -> bool:
    """A check that fails in a `repeat` fails only its round, and not the run."""
    return end.section == "check" and any(isinstance(step, Round) for step in ExecutionId.parse(end.path).steps)


def _type_and_kind(error: ErrorInfo) -> dict[str, Any]:
    if error.type not in ERROR_TYPES:
        return {"type": None, "kind": error.kind}
    return {"type": error.type, "kind": error.kind}


def _without_empty(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value}

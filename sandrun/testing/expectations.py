"""Compares how a run went with what its case expects."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sandrun.errors import ErrorInfo, Failure, InternalError, RecordError
from sandrun.events import NodeFinished, NodeStarted
from sandrun.execution_id import ExecutionId, names_covering
from sandrun.records.files import GIVEN_TEXTS, read_given
from sandrun.records.recorder import Recorder
from sandrun.records.state import RunState
from sandrun.testing.models import Case, ExpectedError, ExpectedNode, Matcher, name_of_call
from sandrun.text import as_text
from sandrun.workflow.document import as_data
from sandrun.workflow.graph import Graph


class Difference(NamedTuple):
    what: str
    expected: str
    got: str


class Observed:
    """Answers questions about a run that has ended. Its values come with their secrets restored."""

    def __init__(self, graph: Graph, state: RunState, calls: list[NodeStarted], recorder: Recorder) -> None:
        self._graph = graph
        self._attempt = state.attempts[-1]
        self._calls = calls
        self._recorder = recorder
        self._nodes = {node.id: node for node in state.nodes(self._attempt)}
        assert self._attempt.finished
        self.ending = self._attempt.finished

    def reached(self) -> set[str]:
        """Returns the ids of the nodes that ran."""
        return {each.node for each in self._attempt.executions.values() if each.started or _has_run(each.finished)}

    def internal_errors(self) -> list[str]:
        error = self.ending.error
        if error and error.type in (InternalError.__name__, RecordError.__name__):
            return [error.message]
        return []

    def node(self, name: str) -> tuple[str, NodeFinished | None]:
        """Returns the status and the end of a node, a round or an item. If a name covers several, the last counts."""
        state = self._nodes.get(name)
        if state:
            finished = state.main.finished if state.main else None
            return state.status, finished
        executions = self._attempt.executions
        covered = [each for path, each in executions.items() if name in names_covering(path)]
        if covered:
            finished = executions.get(name, covered[-1]).finished
            if finished:
                return finished.status, finished
        return "pending", None

    def calls(self, name: str) -> list[NodeStarted]:
        name = name_of_call(name, self._graph.nodes)
        return [call for call in self._calls if name in names_covering(call.path)]

    def names_of_failure(self, path: str) -> list[str]:
        """Returns the names that cover a failed execution. A failed check is also a failure of its node."""
        node = self._graph.nodes.get(ExecutionId.parse(path).node)
        if node and node.section == "check" and node.parent:
            return names_covering(path) + names_covering(node.parent.id + path.removeprefix(node.id))
        return names_covering(path)

    def prompts(self, name: str) -> list[str]:
        givens = (read_given(self._recorder.folder.path, call.folder) for call in self.calls(name))
        return [self.value(_as_prompt(given)) for given in givens if given]

    def value(self, recorded: Any) -> Any:
        """Returns the real value of a recorded one, which may be masked or stored in a file."""
        try:
            loaded = self._recorder.load(recorded)
            if loaded is recorded:
                return self._recorder.masker.unmask(recorded)
            return loaded
        except Failure as failure:
            return f"({failure})"


def _has_run(finished: NodeFinished | None) -> bool:
    return finished is not None and finished.status != "skipped"


def _as_prompt(given: dict[str, Any]) -> str:
    """Returns what `prompts` matches. For a command that is its words and input; for a request, its URL and body."""
    text = given.get("prompt") or given.get("ask")
    if text:
        return str(text)
    parts = [" ".join(given.get("argv", [])), given.get("request"), *map(given.get, GIVEN_TEXTS)]
    return "\n".join(filter(None, parts))


def differences(case: Case, run: Observed) -> Iterator[Difference]:
    """Yields each way in which a run differs from what its case expects."""
    expect = case.expect
    ending = run.ending
    status = expect.status or ("failed" if expect.error else "succeeded")
    if ending.status != status:
        yield Difference("status", status, _with_cause(ending.status, ending.error))
    elif expect.error:
        yield from _error_differences("error", expect.error, ending.error, run)
    if expect.output:
        outputs = []
        if ending.status == "succeeded":
            outputs.append(run.value(ending.output_file or ending.output))
        yield from _unmatched("output", expect.output, outputs)
    for name, expected in expect.nodes.items():
        yield from _node_differences(name, expected, run)
    for name, matcher in expect.prompts.items():
        yield from _unmatched(f"prompts.{name}", matcher, [each.strip() for each in run.prompts(name)])


def _with_cause(status: str, error: ErrorInfo | None) -> str:
    if not error:
        return status
    if error.node:
        status += f" at {error.node}"
    return f"{status}: {error.type}: {error.message}"


def _node_differences(name: str, expected: ExpectedNode, run: Observed) -> Iterator[Difference]:
    what = f"nodes.{name}"
    status, end = run.node(name)
    error = end.error if end else None
    if expected.status not in (None, status):
        yield Difference(f"{what}.status", str(expected.status), _with_cause(status, error))
    facts: dict[str, object] = {"handled": None, "agent": None, "calls": len(run.calls(name))}
    if end:
        facts.update(handled=end.handled, agent=end.agent)
    for key, got in facts.items():
        wanted = getattr(expected, key)
        if wanted in (None, got):
            continue
        if got is None:
            got = f"none (its status is {status})"
        yield Difference(f"{what}.{key}", str(wanted), str(got))
    if expected.output:
        outputs = []
        if end and end.has_output:
            outputs.append(run.value(end.output_file or end.output))
        yield from _unmatched(f"{what}.output", expected.output, outputs)
    if expected.error:
        yield from _error_differences(f"{what}.error", expected.error, error, run)


def _error_differences(
    what: str, expected: ExpectedError, got: ErrorInfo | None, run: Observed
) -> Iterator[Difference]:
    if got is None:
        yield Difference(what, expected.kind or expected.type or "an error", "no error")
        return
    for key in ("type", "kind", "node"):
        wanted = getattr(expected, key)
        value = getattr(got, key)
        # A node has several names. For a type or a kind, `names_of_failure` returns just the value itself.
        if wanted not in (None, *run.names_of_failure(value or "")):
            yield Difference(f"{what}.{key}", wanted, f"{value or 'none'} ({got.message})")
    if expected.message:
        yield from _unmatched(f"{what}.message", expected.message, [run.value(got.message)])


def _unmatched(what: str, matcher: Matcher, values: Sequence[Any]) -> Iterator[Difference]:
    """Yields a difference if `values` do not satisfy the matcher.

    Some value must have each wanted part, and none may have an unwanted one. With no values, nothing matches.
    """
    texts = [as_text(value) for value in values]
    wanted = []
    if "equals" in matcher.model_fields_set and not any(_equals(matcher.equals, value) for value in values):
        wanted.append(_shown(as_data(matcher.equals)))
    for part in matcher.contains:
        if not any(part in text for text in texts):
            wanted.append(f"text that contains {_shown(part)}")
    for part in matcher.not_contains:
        if not texts or any(part in text for text in texts):
            wanted.append(f"text that does not contain {_shown(part)}")
    if matcher.matches and not any(re.search(matcher.matches, text) for text in texts):
        wanted.append(f"text that matches {matcher.matches}")
    if wanted:
        yield Difference(what, "\n".join(wanted), "\n".join(map(_shown, values)) or "none")


def _equals(written: Any, value: Any) -> bool:
    """Compares a value of a test file with a real one.

    An unquoted 42 equals both the number and the text that a command prints. `true` never equals 1.
    """
    if isinstance(written, dict) and isinstance(value, dict):
        return written.keys() == value.keys() and all(_equals(item, value[key]) for key, item in written.items())
    if isinstance(written, list) and isinstance(value, list):
        return len(written) == len(value) and all(map(_equals, written, value))
    if isinstance(value, str):
        return isinstance(written, str) and written.rstrip("\n") == value.rstrip("\n")
    data = as_data(written)
    return bool(data == value) and isinstance(data, bool) == isinstance(value, bool)


def _shown(value: Any) -> str:
    if isinstance(value, str):
        return f'"{value}"'  # It is not escaped, or a secret in it might not be found and masked.
    return json.dumps(value, ensure_ascii=False)

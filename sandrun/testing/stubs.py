"""What a node does in place of its work: it takes its next stub, and ends as a real node of its kind would have."""

import asyncio
import json
from collections import Counter
from functools import partial
from typing import Any

from sandrun.errors import AgentError, CommandError, Failure, Fault, HttpError
from sandrun.event_values import Usage
from sandrun.events import UsageReported
from sandrun.execution_id import ExecutionId, names_covering
from sandrun.nodes.agent.spec import AgentNode
from sandrun.nodes.agent.stream_log import STUB_FILE, plain_messages
from sandrun.nodes.ask import AskNode
from sandrun.nodes.leaf import Action, LeafNode, PrepareContext, RunContext, Waiting
from sandrun.nodes.value import FailNode, ValueNode
from sandrun.providers.answers import ends_with_signal, why_not_counted
from sandrun.providers.transcript import describe_exit
from sandrun.testing.models import ERROR_TYPES, Case, Stub, StubError
from sandrun.testing.scratch import Places
from sandrun.text import as_text, plural, some, suggest, to_bytes
from sandrun.workflow.checks import Problems
from sandrun.workflow.document import as_data
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.models import BaseNode

_SECONDS_UNTIL_CANCELLED = 10
_KEYS_OF_ANY_STUB = {"output", "error", "files", "unfinished"}
_KEYS_BY_KIND = {
    "agent": {"stdout", "stderr", "exit_code", "usage", "messages"},
    "run": {"stdout", "stderr", "exit_code"},
    "http": {"stdout"},
    "ask": {"choice", "message"},
}
_USUAL_ERRORS: dict[str, type[Failure]] = {"agent": AgentError, "http": HttpError}


class CaseError(Failure):
    """The case cannot go on. It fails whatever it expects."""

    catchable = False


def needs_stub(spec: BaseNode) -> bool:
    """Returns whether a node makes a call. The harmless kinds are the ones listed, so a new kind never runs unasked."""
    return isinstance(spec, LeafNode) and not isinstance(spec, ValueNode | FailNode)


def why_no_stub(node: GraphNode) -> str:
    """Returns the message for a case that names `node` as a call, although it makes none."""
    inside = [each.id for each in node.walk() if needs_stub(each.spec) and node.encloses(each)]
    fix = "name an agent, command, request or question"
    if inside:
        fix = f"name the nodes inside it: {some(inside)}"
    return f"`{node.id}` is a {node.spec.kind} node, which makes no call; {fix}"


def stub_problems(stubs: Stub | list[Stub], node: GraphNode) -> Problems:
    """Yields what is wrong with a node's stubs, at locations that are relative to them."""
    if not needs_stub(node.spec):
        yield (), why_no_stub(node)
    elif isinstance(stubs, list):
        for index, stub in enumerate(stubs):
            for location, message in _problems_of(stub, node.spec):
                yield (index, *location), message
    else:
        yield from _problems_of(stubs, node.spec)


def _problems_of(stub: Stub, spec: BaseNode) -> Problems:
    allowed = _KEYS_OF_ANY_STUB | _KEYS_BY_KIND.get(spec.kind, set())
    for key in sorted(stub.model_fields_set - allowed):
        yield (key,), f"`{key}` is not for the stub of a node of the kind {spec.kind}"
    if spec.kind == "run" and stub.has_output and stub.stdout is not None:
        yield ("output",), "a command's output is its stdout; give one of the two"
    if isinstance(spec, AskNode) and not (stub.error or stub.unfinished):
        choice, _ = _answer(stub)
        if choice not in spec.offered:
            fault = f"`{choice}` is not on offer" if choice else "give a `choice`"
            yield (), f"{fault}; {suggest(choice, spec.offered)}"


def _answer(stub: Stub) -> tuple[str, str]:
    """Returns the choice and the message of an answer. `output` may hold both, or be the choice."""
    output = stub.output if isinstance(stub.output, dict) else {"choice": stub.output}
    choice = stub.choice or as_printed(output.get("choice"))
    message = stub.message or as_printed(output.get("message"))
    return choice, message


class Stubs:
    """Hands out a case's stubs during one run of it."""

    def __init__(self, case: Case, places: Places) -> None:
        self._case = case
        self._places = places
        self._taken = Counter[str]()
        self.problems: list[str] = []

    def action_for(self, call: ExecutionId, spec: LeafNode, context: PrepareContext) -> Action | None:
        """Returns the action that replaces a node's work, or None to let the node do its own."""
        named = (name for name in names_covering(call.path) if name in self._case.stubs or name in self._case.real)
        name = next(named, call.node)
        if not needs_stub(spec):
            return None
        if name in self._case.real:
            if self._places.is_substitute(context.cwd):
                raise self._stop(f"`{call.path}` cannot be `real`, as its `cwd` lies outside the repository")
            return None
        given = spec.prepare(context).given  # A template that would fail in a real run fails here too.
        if spec.calls_agent:
            given = {**given, "format": "text"}
        return Action(given, partial(self._perform, call, name, spec, context, given.get("prompt", "")))

    def _stop(self, problem: str) -> CaseError:
        """Records a problem of the case, and returns the error to raise for it."""
        self.problems.append(problem)
        return CaseError(problem)

    def _take(self, call: ExecutionId, name: str) -> Stub:
        stubs = self._case.stubs.get(name)
        if stubs is None:
            raise self._stop(f"`{call.path}` was reached and has no stub; add it to `stubs` or `real`")
        if not isinstance(stubs, list):
            return stubs
        self._taken[name] += 1
        if self._taken[name] > len(stubs):
            number = plural(len(stubs), "stub")
            raise self._stop(f"`{call.path}` was reached and has no stub left: `{name}` has {number}")
        return stubs[self._taken[name] - 1]

    async def _perform(
        self, call: ExecutionId, name: str, spec: LeafNode, prepared: PrepareContext, prompt: str, context: RunContext
    ) -> Any:
        stub = self._take(call, name)
        await asyncio.sleep(0)  # The nodes beside it start, as they would while it ran.
        if stub.files or spec.kind == "run" or (spec.kind == "http" and not _is_unreachable(stub)):
            context.effects.begin()
        try:
            files = {prepared.render.text(file, "files"): text for file, text in stub.files.items()}
            self._places.write(prepared.cwd, files)
        except (ValueError, Failure) as error:
            raise self._stop(f"the stub of `{call.path}`: {error}") from None
        if stub.unfinished:
            if isinstance(spec, AskNode):
                raise Waiting
            await asyncio.sleep(_SECONDS_UNTIL_CANCELLED)
            raise self._stop(f"the stub of `{call.path}` is `unfinished`, but no failure cancelled it")
        return _act_out(stub, spec, prompt, context)


def _is_unreachable(stub: Stub) -> bool:
    return stub.error is not None and stub.error.kind == "network"


def _act_out(stub: Stub, spec: LeafNode, prompt: str, context: RunContext) -> Any:
    """Writes the logs and sets the facts that a real call would have. Then it returns the output, or raises."""
    text = stub.stdout or ""
    if stub.has_output:
        text = as_printed(stub.output)
    messages = [*stub.messages, *plain_messages(text)]
    with context.record.logs(live=False, answer=lambda: text, messages=lambda _: messages) as (stdout, stderr):
        printed = text if stub.stdout is None else stub.stdout
        stdout.write(to_bytes(printed))
        stderr.write(to_bytes(stub.stderr or ""))
    if spec.calls_agent:
        context.record.facts.session_id = f"stub-{context.record.folder.rpartition('/')[2]}"
        recorder = context.record.recorder
        recorder.write_masked(f"{context.record.folder}/{STUB_FILE}", [json.dumps(recorder.masker.mask(messages))])
        _spend(stub, context)
    if spec.starts_program:
        context.record.facts.exit_code = _exit_code(stub)
    if stub.error or stub.exit_code:
        raise _failure(stub, spec, context.record.facts.exit_code)
    if isinstance(spec, AgentNode):
        context.record.facts.completed = ends_with_signal(text, spec.completion_signal, prompt)
        context.record.facts.missed_signal = why_not_counted(text, spec.completion_signal, prompt)
        return text
    if isinstance(spec, AskNode):
        return spec.outcome(*_answer(stub))
    if spec.kind == "run":
        return stdout.trimmed
    if stub.has_output:
        return as_data(stub.output)
    return text


def _exit_code(stub: Stub) -> int | None:
    if stub.exit_code:
        return stub.exit_code
    if stub.error is None:
        return 0
    if stub.error.type in (None, AgentError.__name__, CommandError.__name__):
        return 1
    return None  # With any other error, such as a timeout, the program did not exit by itself.


def as_printed(written: Any) -> str:
    """Returns a value of a test file as text: a scalar as it is spelled, and a list or a mapping as JSON."""
    if isinstance(written, dict | list):
        return as_text(as_data(written))
    return str(written or "")


def _spend(stub: Stub, context: RunContext) -> None:
    if stub.usage:
        context.spending.used = context.spending.used_before + Usage(
            output_tokens=stub.usage.tokens, usd=stub.usage.usd
        )
        context.record.recorder.emit(
            UsageReported(
                **context.record.identity, usage=context.spending.used, session_id=None, session_total=Usage()
            )
        )


def _failure(stub: Stub, spec: LeafNode, exit_code: int | None) -> Failure:
    error = stub.error or StubError()
    error_class = _USUAL_ERRORS.get(spec.kind, CommandError)
    if error.type:
        error_class = ERROR_TYPES[error.type]
    how = "failed"
    facts = {}
    if error.kind:
        how = f"failed ({error.kind})"
        facts = Fault(error.kind).facts()
    elif exit_code:
        how = describe_exit(exit_code)
    message = error.message or f"{spec.provider or 'the stub'} {how}"
    detail = (stub.stderr or stub.stdout or "").strip()
    return error_class(message, exit_code=exit_code, detail=detail or None, **facts)

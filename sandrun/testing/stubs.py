"""What a node does in place of its work: it gets its next stub, and ends as its own kind would have."""

import asyncio
import json
from collections import Counter
from functools import partial
from typing import Any

from sandrun.errors import AgentError, CommandError, Failure, Fault, HttpError
from sandrun.events import Usage, UsageReported
from sandrun.execution_id import ExecutionId
from sandrun.nodes.agent.spec import AgentNode
from sandrun.nodes.agent.stream_log import STUB_FILE, plain_messages
from sandrun.nodes.ask import AskNode
from sandrun.nodes.contexts import PrepareContext, RunContext
from sandrun.nodes.leaf import Action, LeafNode, Waiting
from sandrun.nodes.value import FailNode, ValueNode
from sandrun.providers.answers import ends_with_signal, why_not_counted
from sandrun.providers.transcript import describe_exit
from sandrun.testing.models import ERROR_TYPES, Case, Stub
from sandrun.testing.names import names_for
from sandrun.testing.scratch import Places
from sandrun.text import as_text, plural, some, suggest, to_bytes
from sandrun.workflow.checks import Problems
from sandrun.workflow.document import as_data
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.models import BaseNode

_SECONDS_UNTIL_CANCELLED = 10
_FOR_ALL = {"output", "error", "files", "unfinished"}
_KEYS_BY_KIND = {
    "agent": {"stdout", "stderr", "exit_code", "usage", "messages"},
    "run": {"stdout", "stderr", "exit_code"},
    "http": {"stdout"},
    "ask": {"choice", "message"},
}
_USUAL_ERRORS = {"agent": AgentError, "http": HttpError}


class CaseError(Failure):
    """The case cannot go on. It fails whatever it expects."""

    catchable = False


def needs_stub(spec: BaseNode) -> bool:
    """The harmless kinds are the ones listed, so that a new kind never runs unasked."""
    return isinstance(spec, LeafNode) and not isinstance(spec, ValueNode | FailNode)


def why_no_stub(node: GraphNode) -> str:
    inside = [each.id for each in node.walk() if needs_stub(each.spec) and node.encloses(each)]
    fix = f"name the nodes inside it: {some(inside)}" if inside else "name an agent, command, request or question"
    return f"`{node.id}` is a {node.spec.kind} node, which makes no call; {fix}"


def stub_problems(stubs: Stub | list[Stub], node: GraphNode) -> Problems:
    kind = node.spec.kind
    if not needs_stub(node.spec):
        yield (), why_no_stub(node)
        return
    for index, stub in enumerate(stubs if isinstance(stubs, list) else [stubs]):
        place = (index,) if isinstance(stubs, list) else ()
        for key in sorted(stub.model_fields_set - _FOR_ALL - _KEYS_BY_KIND.get(kind, set())):
            yield (*place, key), f"`{key}` is not for the stub of a node of the kind {kind}"
        if kind == "run" and stub.has_output and stub.stdout is not None:
            yield (*place, "output"), "a command's output is its stdout; give one of the two"
        is_answered, (choice, _) = not (stub.error or stub.unfinished), _answer(stub)
        if isinstance(node.spec, AskNode) and is_answered and choice not in node.spec.offered:
            fault = f"`{choice}` is not on offer" if choice else "give a `choice`"
            yield place, f"{fault}; {suggest(choice, node.spec.offered)}"


def _answer(stub: Stub) -> tuple[str, str]:
    """From `choice` and `message`, or from an `output` that has them or is the choice."""
    output = stub.output if isinstance(stub.output, dict) else {"choice": stub.output}
    return stub.choice or _as_printed(output.get("choice")), stub.message or _as_printed(output.get("message"))


class Stubs:
    """Those of one run of one case."""

    def __init__(self, case: Case, places: Places) -> None:
        self._case, self._places = case, places
        self._taken = Counter[str]()
        self.problems: list[str] = []

    def action_for(self, call: ExecutionId, spec: LeafNode, context: PrepareContext) -> Action | None:
        """None lets the node do its own work."""
        named = (name for name in names_for(call.path) if name in self._case.stubs or name in self._case.real)
        name = next(named, call.node)
        if not needs_stub(spec):
            return None
        if name in self._case.real:
            if self._places.stands_for_another(context.cwd):
                raise self._stop(f"`{call.path}` cannot be `real`, as its `cwd` lies outside the repository")
            return None
        given = spec.prepare(context).given  # So a template that would fail in a real run fails here.
        given = {**given, "format": "text"} if spec.calls_agent else given
        return Action(given, partial(self._perform, call, name, spec, context, given.get("prompt", "")))

    def _stop(self, problem: str) -> CaseError:
        self.problems.append(problem)
        return CaseError(problem)

    def _take(self, call: ExecutionId, name: str) -> Stub:
        if (stubs := self._case.stubs.get(name)) is None:
            raise self._stop(f"`{call.path}` was reached and has no stub; add it to `stubs` or `real`")
        if not isinstance(stubs, list):
            return stubs
        self._taken[name] += 1
        if self._taken[name] > len(stubs):
            raise self._stop(
                f"`{call.path}` was reached and has no stub left: `{name}` has {plural(len(stubs), 'stub')}"
            )
        return stubs[self._taken[name] - 1]

    async def _perform(
        self, call: ExecutionId, name: str, spec: LeafNode, prepared: PrepareContext, prompt: str, context: RunContext
    ) -> Any:
        stub = self._take(call, name)
        await asyncio.sleep(0)  # The nodes beside it start, as they would while it ran.
        if stub.files or spec.kind == "run" or (spec.kind == "http" and not _is_unreachable(stub)):
            context.note_acting()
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
    text = _as_printed(stub.output) if stub.has_output else stub.stdout or ""
    messages = [*stub.messages, *plain_messages(text)]
    with context.logs(live=False, answer=lambda: text, messages=lambda _: messages) as (stdout, stderr):
        stdout.write(to_bytes(text if stub.stdout is None else stub.stdout))
        stderr.write(to_bytes(stub.stderr or ""))
    if spec.calls_agent:
        context.facts.session_id = f"stub-{context.folder.rpartition('/')[2]}"
        recorder = context.recorder
        recorder.write_masked(f"{context.folder}/{STUB_FILE}", [json.dumps(recorder.masker.mask(messages))])
        _spend(stub, context)
    if spec.starts_program:
        has_exited = stub.error is None or stub.error.type in (None, AgentError.__name__, CommandError.__name__)
        context.facts.exit_code = stub.exit_code or (int(stub.error is not None) if has_exited else None)
    if stub.error or stub.exit_code:
        raise _failure(stub, spec, context.facts.exit_code)
    if isinstance(spec, AgentNode):
        context.facts.completed = ends_with_signal(text, spec.completion_signal, prompt)
        context.facts.missed_signal = why_not_counted(text, spec.completion_signal, prompt)
        return text
    if isinstance(spec, AskNode):
        return spec.outcome(*_answer(stub))
    if spec.kind == "run":
        return stdout.trimmed
    return as_data(stub.output) if stub.has_output else text


def _as_printed(output: Any) -> str:
    return as_text(as_data(output)) if isinstance(output, dict | list) else str(output or "")


def _spend(stub: Stub, context: RunContext) -> None:
    if stub.usage:
        context.used = context.used_before + Usage(output_tokens=stub.usage.tokens, usd=stub.usage.usd)
        context.recorder.emit(
            UsageReported(**context.identity, usage=context.used, session_id=None, session_total=Usage())
        )


def _failure(stub: Stub, spec: LeafNode, exit_code: int | None) -> Failure:
    error = stub.error
    kind = error and error.kind
    failure = ERROR_TYPES[error.type] if error and error.type else _USUAL_ERRORS.get(spec.kind, CommandError)
    how = f"failed ({kind})" if kind else describe_exit(exit_code) if exit_code else "failed"
    return failure(
        (error and error.message) or f"{spec.provider or 'the stub'} {how}",
        exit_code=exit_code,
        detail=(stub.stderr or stub.stdout or "").strip() or None,
        **(Fault(kind).facts() if kind else {}),
    )

"""`for_each`: a node once an item."""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from sandrun import limits
from sandrun.engine.concurrency import FailureScope, side_by_side
from sandrun.engine.execution import NodeExecution
from sandrun.engine.results import NO_OUTPUT, Result
from sandrun.engine.scope import Scope
from sandrun.errors import Failure, TemplateError
from sandrun.events import LoopSized, WorkDiscarded
from sandrun.execution_id import Item
from sandrun.git.layout import repository_of
from sandrun.masking import Masker
from sandrun.masking.credentials import credentials_in
from sandrun.nodes.leaf import Waiting
from sandrun.resume.format_1.digests import recorded_item_name
from sandrun.text import as_text
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.template_fields import items_template
from sandrun.workflow.templates import strings_in
from sandrun.workflow.values import describe


class FanOut:
    """Hands out an execution for each item, and makes one result of theirs. `whole` is that of the node."""

    def __init__(self, whole: NodeExecution, item_kind: str) -> None:
        whole.start()
        items = items_of(whole)
        labels = item_labels(whole, items)
        whole.attempt.recorder.emit(LoopSized(**whole.identity, size=len(items)))
        self.whole, self.tree_locks, self._kind = whole, TreeLocks(whole), item_kind
        self.width = width_of(whole, len(items))
        self._results = whole.result.items = [Result(index=index, item=item) for index, item in enumerate(items)]
        self._queue = zip(self._results, _steps(whole, items, labels), strict=True)
        self._keys: list[str] = []

    async def run(self, run_item: Callable[[NodeExecution], Awaitable[None]]) -> None:
        async def take_items(failure_scope: FailureScope) -> None:
            for result, step in self._queue:
                item = item_execution(self.whole, self._kind, step, result.item, failure_scope)
                item.result = result
                self._keys.append(item.key)
                async with self.tree_locks.take(item):
                    if not siblings.stopped:
                        await run_item(item)
                if siblings.stopped:
                    return
                await asyncio.sleep(0)

        async with side_by_side(self.whole.scope.failure_scope, self.whole.attempt.options.keep_going) as siblings:
            for _ in range(self.width):
                siblings.start(take_items)
        self.collect()

    def collect(self) -> None:
        whole, results = self.whole, self._results
        if any(result.status == "waiting" for result in results):
            raise Waiting
        if results and all(result.failure and result.output is NO_OUTPUT for result in results):
            message = f"every item of {whole.id.name} failed, so none is reused"
            whole.attempt.recorder.emit(WorkDiscarded(keys=self._keys, message=message))
            raise _every_item_failed(results)
        set_result(whole, results)


def width_of(whole: NodeExecution, items: int) -> int:
    return min(items, whole.node.spec.max_parallel or whole.attempt.loaded.workflow.max_parallel)


def item_execution(
    whole: NodeExecution, kind: str, step: Item, item: Any, failure_scope: FailureScope
) -> NodeExecution:
    scope = whole.inner(whole.scope).one_pass(step, item=item, index=step.index)
    execution = NodeExecution(whole.attempt, whole.node, replace(scope, failure_scope=failure_scope), "item", kind)
    execution.result.index, execution.result.item = step.index, item
    return execution


def set_result(whole: NodeExecution, results: list[Result]) -> None:
    """From those of its items, of which any failure has been handled."""
    failed = [result for result in results if result.failure]
    outputs = [result.output for result in results if result.output is not NO_OUTPUT]
    whole.result.output = whole.attempt.recorder.keep_list(outputs, whole.path)
    whole.result.status = "failed" if failed else "succeeded"
    whole.result.facts.completed = bool(results) and all(result.facts.completed for result in results)
    if failed:
        whole.result.failure, whole.result.handled = failed[0].failure, failed[0].handled


def items_of(whole: NodeExecution) -> list[Any]:
    items = whole.attempt.renderer(whole.node, whole.scope).value(items_template(whole.node.spec), "for_each")
    if not isinstance(items, list):
        fix = "; make a list of it with `.splitlines()`, `| fromjson` or `output_schema`" * isinstance(items, str)
        gave = "a text" if isinstance(items, str) else describe(items)
        raise TemplateError(f"`for_each` must give a list, but gave {gave}{fix}")
    if len(items) > limits.ITEMS:
        raise TemplateError(f"`for_each` gave {len(items):,} items, past the limit of {limits.ITEMS:,}")
    whole.learn_secrets("items", items)
    return items


def _steps(whole: NodeExecution, items: list[Any], labels: Iterable[str]) -> Iterator[Item]:
    """An item is known by its value, so that one added to the list does not shift the others' records."""
    attempt, seen = whole.attempt, Counter[str]()
    for index, (item, label) in enumerate(zip(items, labels, strict=True)):
        name = recorded_item_name(attempt, whole.node, whole.scope, item) or attempt.digests.of_value(item)
        seen[name] += 1
        yield Item(f"{name}.{seen[name]}", index, label)


def _every_item_failed(failed: list[Result]) -> Failure:
    assert failed[0].failure
    hint = "every item failed, so `on_error: continue` does not carry the run on"
    return Failure.recorded(replace(failed[0].failure.info, hint=hint))


class TreeLocks:
    """Items whose agents may edit one tree take turns, or each would overwrite what the others have read."""

    def __init__(self, whole: NodeExecution) -> None:
        self._whole, node = whole, whole.node
        self._editors = [] if node.spec.max_parallel else [each for each in node.walk() if _edits_in_place(each, node)]
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._has_said_so = False

    def take(self, item: NodeExecution) -> AbstractAsyncContextManager[object]:
        if not self._editors:
            return nullcontext()
        lock = self._locks[self._tree_of(self._editors[0], item.scope)]
        if lock.locked() and not self._has_said_so:
            self._has_said_so = True
            message = "its items take turns, as their agents may edit one tree; add `worktree` to run them side by side"
            self._whole.attempt.warn(message, self._whole.path, level="info")
        return lock

    def _tree_of(self, editor: GraphNode, scope: Scope) -> str:
        """Each item may have a repository of its own through `cwd`. One that cannot be told yet counts as shared."""
        with suppress(TemplateError):
            for each in _between(self._whole.node, editor):
                scope = self._whole.attempt.own_scope(each, scope)
                if each.spec.kind == "uses":  # What is inside reads inputs that are not known yet.
                    break
        return repository_of(scope.cwd) or str(scope.cwd)


def _between(fan_out: GraphNode, inner: GraphNode) -> list[GraphNode]:
    """The nodes whose keys apply to `inner`, from the fan-out down."""
    return [each for each in inner.lineage[len(fan_out.lineage) - 1 :] if each.encloses(inner)]


def _edits_in_place(node: GraphNode, fan_out: GraphNode) -> bool:
    spec = node.spec
    is_editing_agent = spec.calls_agent and spec.provider != "echo" and spec.may_edit
    return is_editing_agent and not any(each.spec.worktree for each in _between(fan_out, node))


_NAMING_KEYS = ("title", "name", "id")
_LONGEST = 40
_LONGEST_READ = 1000
_MASK = r"\*\*\*\[secret:[^\]]*\]"
_TERMINAL_STYLE = r"\x1b\[[0-?]*[ -/]*[@-~]"


def item_labels(whole: NodeExecution, items: list[Any]) -> Iterable[str]:
    """A `label` that cannot be rendered fails the node here, before any item has started."""
    attempt, masker = whole.attempt, whole.attempt.recorder.masker
    if source := whole.node.spec.item_label:
        scopes = (whole.scope.one_pass(Item(""), item=item, index=index) for index, item in enumerate(items))
        return [as_label(attempt.renderer(whole.node, scope).text(source, "label"), masker) for scope in scopes]
    if _is_made_from_a_secret(whole):
        return [""] * len(items)
    names = map(_own_name, items)
    return ("" if name == str(index) else as_label(name, masker) for index, name in enumerate(names))


def _own_name(item: Any) -> str:
    values = [item.get(key) for key in _NAMING_KEYS] if isinstance(item, dict) else [item]
    texts = (as_text(value) for value in values if isinstance(value, str | int | float))
    return next((text for text in texts if text.strip()), "")


def _is_made_from_a_secret(whole: NodeExecution) -> bool:
    """Its items may be pieces of the secret, which no mask would find."""
    scope, templates = whole.scope, whole.node.graph.templates
    reads = {read for _, source in strings_in(items_template(whole.node.spec)) for read in templates.reads(source)}
    values = [scope.file.inputs.get(read[1]) for read in reads if read[0] == "inputs" and read[1:]]
    values += [scope.env.get(read[1]) for read in reads if read[0] == "env" and read[1:]]
    return bool(whole.attempt.recorder.masker.mask(values) != values)


def as_label(text: str, masker: Masker) -> str:
    """One short, printable line. Secrets go before it is cut, as half of one would pass every mask."""
    start = masker.clip(text, _LONGEST_READ)
    line = _without_secrets(start, masker)
    if not line.isprintable():
        line = "".join(each if each.isprintable() else " " for each in re.sub(_TERMINAL_STYLE, "", line))
    # With no bracket in it, a label cannot pass for the end of a name.
    line = _without_secrets(" ".join(line.split()), masker).replace("[", "(").replace("]", ")")
    if len(line) <= _LONGEST:
        return line
    is_path = "/" in line and " " not in line and start == text
    return f"...{line[3 - _LONGEST :]}" if is_path else f"{line[: _LONGEST - 3].rstrip()}..."


def _without_secrets(text: str, masker: Masker) -> str:
    """Also those that no node has used yet, such as the password in a URL."""
    text = re.sub(_MASK, "***", masker.mask_text(text))
    for _, credential in credentials_in("", "", text):
        text = text.replace(credential, "***")
    return text

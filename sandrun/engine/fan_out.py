"""`for_each`: runs a node once for each item of a list, and makes one result of theirs.

Here `whole` is the execution of the node, around those of its items. A backlog shares the public functions.
"""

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
from sandrun.masking import Masker, with_short_masks
from sandrun.masking.credentials import credentials_in
from sandrun.nodes.leaf import Waiting
from sandrun.providers.registry import ECHO
from sandrun.text import as_text
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.template_fields import items_template
from sandrun.workflow.templates import strings_in
from sandrun.workflow.values import describe

_NAMING_KEYS = ("title", "name", "id")
_LONGEST_LABEL = 40
_LONGEST_READ = 1000
_TERMINAL_STYLE = r"\x1b\[[0-?]*[ -/]*[@-~]"


class FanOut:
    """The items of one execution of a `for_each` without `once_per`."""

    def __init__(self, whole: NodeExecution, item_kind: str) -> None:
        self._whole = whole
        self._item_kind = item_kind
        self._keys: list[str] = []

    async def run(self, run_item: Callable[[NodeExecution], Awaitable[None]]) -> None:
        """Runs the items. A few workers take them from one queue, so that a long list starts no task for each."""
        whole = self._whole
        whole.start()
        items = items_of(whole)
        labels = item_labels(whole, items)
        whole.attempt.recorder.emit(LoopSized(**whole.identity, size=len(items)))
        results = [Result(index=index, item=item) for index, item in enumerate(items)]
        whole.result.items = results
        queue = zip(results, _steps(whole, items, labels), strict=True)
        tree_locks = TreeLocks(whole)

        async def take_items(failure_scope: FailureScope) -> None:
            for result, step in queue:
                item = item_execution(whole, self._item_kind, step, result.item, failure_scope)
                item.result = result
                self._keys.append(item.key)
                async with tree_locks.take(item):
                    if not siblings.stopped:
                        await run_item(item)
                if siblings.stopped:
                    return
                await asyncio.sleep(0)  # Items that never wait must not starve other nodes and signals.

        async with side_by_side(whole.scope.failure_scope, whole.attempt.options.keep_going) as siblings:
            for _ in range(width_of(whole, len(items))):
                siblings.start(take_items)
        self._collect(results)

    def _collect(self, results: list[Result]) -> None:
        """Sets the node's result. Raises if an item waits, or if every item failed with no output."""
        whole = self._whole
        if any(result.status == "waiting" for result in results):
            raise Waiting
        errors = [result.error for result in results if result.error and result.output is NO_OUTPUT]
        if errors and len(errors) == len(results):
            message = f"every item of {whole.id.name} failed, so none is reused"
            whole.attempt.recorder.emit(WorkDiscarded(keys=self._keys, message=message))
            hint = "every item failed, so `on_error: continue` does not carry the run on"
            raise Failure.recorded(replace(errors[0], hint=hint))
        set_result(whole, results)


def items_of(whole: NodeExecution) -> list[Any]:
    items = whole.attempt.rendering.renderer(whole.node, whole.scope).value(items_template(whole.node.spec), "for_each")
    if isinstance(items, str):
        fix = "make a list of it with `.splitlines()`, `| fromjson` or `output_schema`"
        raise TemplateError(f"`for_each` must give a list, but gave a text; {fix}")
    if not isinstance(items, list):
        raise TemplateError(f"`for_each` must give a list, but gave {describe(items)}")
    if len(items) > limits.ITEMS:
        raise TemplateError(f"`for_each` gave {len(items):,} items, past the limit of {limits.ITEMS:,}")
    whole.learn_secrets("items", items)
    return items


def _steps(whole: NodeExecution, items: list[Any], labels: Iterable[str]) -> Iterator[Item]:
    """Yields each item's part of an execution id. It is named by its value, so a new item shifts no other's record."""
    seen = Counter[str]()
    for index, (item, label) in enumerate(zip(items, labels, strict=True)):
        name = whole.attempt.reuse.item_name(whole, item)
        seen[name] += 1
        yield Item(f"{name}.{seen[name]}", index, label)


def width_of(whole: NodeExecution, items: int) -> int:
    """Returns how many of the items may run at once."""
    return min(items, whole.node.spec.max_parallel or whole.attempt.loaded.workflow.max_parallel)


def item_execution(
    whole: NodeExecution, kind: str, step: Item, item: Any, failure_scope: FailureScope
) -> NodeExecution:
    scope = whole.inner(whole.scope).one_pass(step, item=item, index=step.index)
    execution = NodeExecution(whole.attempt, whole.node, replace(scope, failure_scope=failure_scope), "item", kind)
    execution.result.index = step.index
    execution.result.item = item
    return execution


def set_result(whole: NodeExecution, results: list[Result]) -> None:
    """Makes the node's result from those of its items. Any failure among them has been handled."""
    outputs = [result.output for result in results if result.output is not NO_OUTPUT]
    whole.result.output = whole.attempt.recorder.keep_list(outputs, whole.path)
    whole.result.facts.completed = bool(results) and all(result.facts.completed for result in results)
    failed = [result for result in results if result.failure]
    if failed:
        whole.result.status = "failed"
        whole.result.failure = failed[0].failure
        whole.result.handled = failed[0].handled
    else:
        whole.result.status = "succeeded"


class TreeLocks:
    """Makes the items take turns whose agents may edit one tree, or each would overwrite what the others have read."""

    def __init__(self, whole: NodeExecution) -> None:
        self._whole = whole
        self._editors: list[GraphNode] = []
        if not whole.node.spec.max_parallel:  # With that key, the author has chosen.
            self._editors = [node for node in whole.node.walk() if _edits_in_place(node, whole.node)]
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
        """Returns the tree that the agent edits in this item. A `cwd` that cannot be rendered yet is passed over."""
        with suppress(TemplateError):
            for node in _between(self._whole.node, editor):
                scope = self._whole.attempt.rendering.own_scope(node, scope)
                if node.spec.kind == "uses":  # What is inside reads inputs that are not known yet.
                    break
        return repository_of(scope.workplace.cwd) or str(scope.workplace.cwd)


def _between(fan_out: GraphNode, inner: GraphNode) -> list[GraphNode]:
    """Returns the nodes whose keys apply to `inner`, from the fan-out down."""
    return [node for node in inner.lineage[len(fan_out.lineage) - 1 :] if node.encloses(inner)]


def _edits_in_place(node: GraphNode, fan_out: GraphNode) -> bool:
    spec = node.spec
    is_editing_agent = spec.is_editing_agent and spec.provider != ECHO
    return is_editing_agent and not any(each.spec.worktree for each in _between(fan_out, node))


def item_labels(whole: NodeExecution, items: list[Any]) -> Iterable[str]:
    """Returns what the items are called. A label is only ever shown, and no result depends on it."""
    if whole.node.spec.item_label:
        # A `label` that cannot be rendered fails the node here, before any item has started.
        return [_written_label(whole, whole.node.spec.item_label, item, index) for index, item in enumerate(items)]
    if _is_made_from_a_secret(whole):
        return [""] * len(items)
    return (_own_label(item, index, whole.attempt.recorder.masker) for index, item in enumerate(items))


def _written_label(whole: NodeExecution, source: str, item: Any, index: int) -> str:
    scope = whole.scope.before_item(item, index)
    text = whole.attempt.rendering.renderer(whole.node, scope).text(source, "label")
    return as_label(text, whole.attempt.recorder.masker)


def _own_label(item: Any, index: int, masker: Masker) -> str:
    """A plain item is its own label, and a mapping is called by its title, name or id."""
    values = [item]
    if isinstance(item, dict):
        values = [item.get(key) for key in _NAMING_KEYS]
    texts = (as_text(value) for value in values if isinstance(value, str | int | float))
    name = next((text for text in texts if text.strip()), "")
    if name == str(index):
        return ""
    return as_label(name, masker)


def _is_made_from_a_secret(whole: NodeExecution) -> bool:
    """Tells whether `for_each` reads a secret input or variable. Its items may be pieces that no mask would find."""
    values = []
    for _, source in strings_in(items_template(whole.node.spec)):
        for read in whole.node.graph.templates.reads(source):
            match read:
                case ("inputs", name, *_):
                    values.append(whole.scope.file.inputs.get(name))
                case ("env", name, *_):
                    values.append(whole.scope.env.get(name))
    return bool(whole.attempt.recorder.masker.mask(values) != values)


def as_label(text: str, masker: Masker) -> str:
    """Returns one short, printable line. Secrets go before it is cut, as half of one would pass every mask."""
    start = masker.clip(text, _LONGEST_READ)
    line = _without_secrets(start, masker)
    if not line.isprintable():
        line = re.sub(_TERMINAL_STYLE, "", line)
        line = "".join(character if character.isprintable() else " " for character in line)
    line = _without_secrets(" ".join(line.split()), masker)
    line = line.replace("[", "(").replace("]", ")")  # With no bracket in it, a label cannot pass for the end of a name.
    if len(line) <= _LONGEST_LABEL:
        return line
    kept = _LONGEST_LABEL - len("...")
    is_path = "/" in line and " " not in line and start == text
    if is_path:
        return f"...{line[-kept:]}"
    return f"{line[:kept].rstrip()}..."


def _without_secrets(text: str, masker: Masker) -> str:
    """Hides the known secrets in the text, and those that no node has used yet, such as the password in a URL."""
    text = with_short_masks(masker.mask_text(text))
    for _, credential in credentials_in("", "", text):
        text = text.replace(credential, "***")
    return text

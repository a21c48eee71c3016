"""These are the digests of format 1. They must come out as they did then, or recorded work would be done again.

Up to 0.2 an execution has one `fingerprint`, and in 0.3 it has `saw`. In both, its agent and model count. So that
`--model` and `--agent` repeat nothing, they are made from the workflow as each earlier attempt's flags shaped it.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from sandrun.engine.context import AttemptContext
from sandrun.engine.definitions import Definitions, spec_as_data
from sandrun.engine.scope import FileScope, Scope
from sandrun.errors import WorkflowError
from sandrun.events import AttemptStarted
from sandrun.execution_id import ExecutionId, Item
from sandrun.masking import Masker
from sandrun.masking.spellings import as_number_mask, as_text_spellings
from sandrun.nodes.agent.spec import AgentNode
from sandrun.providers.registry import ECHO
from sandrun.records.side_files import read_import_note
from sandrun.text import digest, to_bytes
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.load import LoadedWorkflow, load_workflow
from sandrun.workflow.options import Overrides
from sandrun.workflow.templates import Read

_OPENING = "***[secret:"


def dependencies_like(
    then: Mapping[str, str], attempt: AttemptContext, node: GraphNode, scope: Scope, in_full: bool
) -> dict[str, str] | None:
    """Returns the dependencies that 0.3 would record now, or None if the definition is no longer that in `then`."""
    for saw in _dependencies(attempt, node, scope, in_full):
        if saw["definition"] == then["definition"]:
            return saw
    return None


def has_fingerprint(fingerprint: str, attempt: AttemptContext, node: GraphNode, scope: Scope, in_full: bool) -> bool:
    """Tells whether 0.2 would give the execution this fingerprint now."""
    ways = _as_earlier_defined(attempt, node, scope, attempt.history.attempts)
    return any(
        fingerprint == _fingerprint(attempt, definitions, earlier, scope, in_full) for definitions, earlier in ways
    )


def recovery_stamp(attempt: AttemptContext, node: GraphNode, scope: Scope, key: str, message: str) -> str | None:
    """Returns the stamp that a `then: recover` branch depends on, if an attempt of format 1 began the branch."""
    began_in = attempt.history.retries.recovered_in_format_1.get(key)
    if began_in is None:
        return None
    for definitions, earlier in _as_earlier_defined(attempt, node, scope, [began_in]):
        if began_in.version.startswith(("0.1.", "0.2.")):
            cause = Format1Masks(attempt.recorder.masker).mask(message)
            return digest(_fingerprint(attempt, definitions, earlier, scope, in_full=False), cause)
        saw = _dependencies_as_defined(attempt, definitions, earlier, scope, in_full=False)
        return digest(digest(sorted(saw.items())), attempt.digests.of_value(message))
    return None


def is_same_act(fingerprint: str, attempt: AttemptContext, node: GraphNode, scope: Scope) -> bool:
    """Tells whether 0.2 or 0.3 would now give the node's act this fingerprint."""
    in_0_3 = (digest(sorted(saw.items())) for saw in _dependencies(attempt, node, scope, in_full=False))
    return fingerprint in in_0_3 or has_fingerprint(fingerprint, attempt, node, scope, in_full=False)


def recorded_item_name(attempt: AttemptContext, node: GraphNode, scope: Scope, item: Any) -> str | None:
    """Returns the name under which 0.2 has recorded this item, if it has."""
    if not attempt.history.has_format_1:
        return None
    name = hashlib.sha256(to_bytes(json.dumps(Format1Masks(attempt.recorder.masker).mask(item)))).hexdigest()[:16]
    first = ExecutionId(node.id, (*scope.steps, Item(f"{name}.1")))
    return name if attempt.history.executions.knows(first.key) else None


class _Definitions(Definitions):
    """Describes nodes as format 1 did: the agent and model count, and a node's `args` replace the defaults'."""

    def as_data(self, node: GraphNode, in_full: bool, inner_digest: Callable[[GraphNode], str]) -> list[Any]:
        data = super().as_data(node, in_full, inner_digest)
        if isinstance(node.spec, AgentNode):
            data[0]["args"] = node.spec.nearest_args
        return data

    def _keys_of_the_worker(self, node: GraphNode) -> set[str]:
        return set()

    def _worker(self, node: GraphNode) -> Any:
        return spec_as_data(node.graph.workflow.providers.get(node.spec.provider or ""), set())

    def _providers_that_count(self, node: GraphNode) -> list[str]:
        return node.providers


class _DefinitionsBeforeChecks(_Definitions):
    """Describes agents as they were before a `check` was added, which changes their default for `on_denied`."""

    def as_data(self, node: GraphNode, in_full: bool, inner_digest: Callable[[GraphNode], str]) -> list[Any]:
        data = super().as_data(node, in_full, inner_digest)
        if node.spec.is_editing_agent and node.judges:
            data[0]["on_denied"] = "fail"
        return data


def _dependencies(attempt: AttemptContext, node: GraphNode, scope: Scope, in_full: bool) -> Iterator[dict[str, str]]:
    for definitions, earlier in _as_earlier_defined(attempt, node, scope, attempt.history.attempts):
        yield _dependencies_as_defined(attempt, definitions, earlier, scope, in_full)


def _dependencies_as_defined(
    attempt: AttemptContext, definitions: Definitions, node: GraphNode, scope: Scope, in_full: bool
) -> dict[str, str]:
    return attempt.digests.of_dependencies(
        node, replace(scope, file=replace(scope.file, definitions=definitions)), in_full
    )


def _fingerprint(
    attempt: AttemptContext, definitions: Definitions, node: GraphNode, scope: Scope, in_full: bool
) -> str:
    reads = sorted({read[:2] for read in definitions.template_reads(node, in_full)})
    values = [_value_of(read, attempt, scope) for read in reads if read[0] in ("inputs", "env", "run", "index")]
    given = Format1Masks(attempt.recorder.masker).mask([values, dict(scope.env.declared), _folder_of(attempt, scope)])
    return digest(scope.upstream_stamp, _definition(definitions, node, in_full), given)


def _as_earlier_defined(
    attempt: AttemptContext, node: GraphNode, scope: Scope, among: Iterable[AttemptStarted]
) -> Iterator[tuple[Definitions, GraphNode]]:
    """Yields each way in which the attempts of format 1 in `among` may have defined the node, given their flags."""
    for agent, model in dict.fromkeys((each.agent, each.model) for each in among if each.format == 1):
        flags = attempt.loaded.loading.flags._replace(agent=agent, model=model)
        try:
            loaded = _file_with_flags(scope.file, flags)
        except WorkflowError:  # The workflow has changed so that those flags no longer suit it.
            continue
        earlier = _counterparts(scope.file.loaded, loaded).get(node, node)
        if _echoing(earlier) == _echoing(node):
            for definitions in _definitions(attempt.loaded):
                yield definitions, earlier


def _echoing(node: GraphNode) -> list[str]:
    """Returns the ids of the `echo` agents in the node. Any agent's work counts for another's, but not `echo`'s."""
    return [each.id for each in node.walk() if each.spec.provider == ECHO]


def _file_with_flags(file: FileScope, flags: Overrides) -> LoadedWorkflow:
    user = file.loaded.graph.root.parent
    if flags == file.loaded.loading.flags:
        return file.loaded
    if file.caller and user:
        return _file_with_flags(file.caller.file, flags).used[user.name].with_inputs(file.inputs)
    return _load_again(file.loaded, flags).with_inputs(file.inputs)


@cache
def _load_again(loaded: LoadedWorkflow, flags: Overrides) -> LoadedWorkflow:
    return load_workflow(loaded.loading.file, flags, loaded.loading.kinds, check=lambda _: None)


@cache
def _counterparts(loaded: LoadedWorkflow, other: LoadedWorkflow) -> dict[GraphNode, GraphNode]:
    return dict(zip(loaded.graph.root.walk(), other.graph.root.walk(), strict=False))


@cache
def _definitions(loaded: LoadedWorkflow) -> tuple[Definitions, ...]:
    return _Definitions(loaded), _DefinitionsBeforeChecks(loaded)


@cache
def _definition(definitions: Definitions, node: GraphNode, in_full: bool) -> str:
    return digest(*definitions.as_data(node, in_full, lambda inner: _definition(definitions, inner, True)))


def _folder_of(attempt: AttemptContext, scope: Scope) -> str:
    """Returns the working folder relative to the run's directory, as it was on the machine where the run began."""
    run = attempt.recorder.folder
    if scope.workplace.cwd.is_relative_to(run.worktrees):
        note = read_import_note(run.path)
        if note:
            return os.path.relpath(note.origin.home / scope.workplace.cwd.relative_to(run.home), note.origin.directory)
    return os.path.relpath(scope.workplace.cwd, attempt.directory)


def _value_of(read: Read, attempt: AttemptContext, scope: Scope) -> Any:
    match read:
        case ("inputs", name) if name in scope.file.inputs:
            return scope.file.inputs[name]
        case ("inputs", *_):
            return dict(scope.file.inputs)
        case ("env", name) if name != "get":
            return scope.env.get(name)
        case ("env", *_):
            return sorted(scope.whole_env.items())
        case ("run", "attempt") | ("run",):
            return attempt.number
        case ("index", *_):
            return scope.loops.names.get("index")
    return None


class Format1Masks:
    """Masks as 0.2 and the release before it did, only to make their digests again. Nothing is stored with them."""

    def __init__(self, masker: Masker) -> None:
        self._secrets = masker.format_1_secrets

    def mask(self, value: Any) -> Any:
        return _masking_of(tuple(self._secrets)).of(value)

    def mask_inputs(self, inputs: dict[str, Any]) -> Any:
        """Masks all but plain keys. With those masked, the run of one issue would be taken for that of another."""
        return _masking_of(tuple(each for each, is_plain in self._secrets.items() if not is_plain)).of(inputs)


@lru_cache(maxsize=1)
def _masking_of(secrets: tuple[tuple[str, str], ...]) -> "_Masking":
    return _Masking(secrets)


class _Masking:
    def __init__(self, secrets: Iterable[tuple[str, str]]) -> None:
        self._masks = {_OPENING: f"{_OPENING}:"}
        for name, secret in secrets:
            label = re.sub(r"[^\w.-]", "-", name, flags=re.ASCII)
            for form, spelling in as_text_spellings(secret):
                if spelling.strip():
                    self._masks.setdefault(_as_valid_text(spelling), f"{_OPENING}{label}{form}]")
        self._longest_first = sorted(self._masks, key=len, reverse=True)

    def of(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.of(key): self.of(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self.of(item) for item in value]
        if isinstance(value, str):
            return self._of_text(_as_valid_text(value))
        if type(value) in (int, float) and str(value) in self._masks:
            return as_number_mask(self._masks[str(value)])
        return value

    def _of_text(self, text: str) -> str:
        found = [re.escape(spelling) for spelling in self._longest_first if spelling in text]
        if not found:
            return text
        return re.sub("|".join(found), lambda match: self._masks[match[0]], text)


def _as_valid_text(text: str) -> str:
    return text.encode(errors="replace").decode()

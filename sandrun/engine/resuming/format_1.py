"""The digests in records that have a `fingerprint` but no `saw`. They must come out as they did, so never edit them."""

import hashlib
import json
import os
from functools import cache
from typing import Any

from sandrun.engine.context import AttemptContext
from sandrun.engine.resuming.definitions import Definitions
from sandrun.engine.scope import Scope
from sandrun.text import digest, to_bytes
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.templates import Read


def fingerprint(attempt: AttemptContext, node: GraphNode, scope: Scope, whole: bool) -> str:
    reads = {read[:2] for read in scope.file.definitions.template_reads(node, whole)}
    values = [_value_of(read, attempt, scope) for read in sorted(reads) if read[0] in ("inputs", "env", "run", "index")]
    folder = _folder_of(attempt, scope)
    read = attempt.recorder.masker.mask_as_format_1([values, dict(scope.env), folder])
    return digest(scope.upstream_version, _definition(scope.file.definitions, node, whole), read)


def _folder_of(attempt: AttemptContext, scope: Scope) -> str:
    """The way from the run's directory to a worktree is the one on the machine where the run began."""
    from sandrun.records.imports import read_import_note

    run = attempt.recorder.folder
    if scope.cwd.is_relative_to(run.worktrees) and (note := read_import_note(run.path)):
        return os.path.relpath(note.origin.home / scope.cwd.relative_to(run.home), note.origin.directory)
    return os.path.relpath(scope.cwd, attempt.directory)


def item_name(attempt: AttemptContext, item: Any) -> str:
    return hashlib.sha256(to_bytes(json.dumps(attempt.recorder.masker.mask_as_format_1(item)))).hexdigest()[:16]


@cache
def _definition(definitions: Definitions, node: GraphNode, whole: bool) -> str:
    return digest(*definitions.as_data(node, whole, lambda inner: _definition(definitions, inner, True)))


def _value_of(read: Read, attempt: AttemptContext, scope: Scope) -> Any:
    match read:
        case ("inputs", name) if name in scope.file.inputs:
            return scope.file.inputs[name]
        case ("inputs", *_):
            return dict(scope.file.inputs)
        case ("env", name) if name != "get":
            return scope.variable(name)
        case ("env", *_):
            return sorted(scope.whole_env.items())
        case ("run", "attempt") | ("run",):
            return attempt.number
        case ("index", *_):
            return scope.loop_names.get("index")
    return None

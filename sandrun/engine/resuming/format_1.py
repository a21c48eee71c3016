"""The digests in records that have a `fingerprint` but no `saw`. They must come out as they did, so never edit them."""

import hashlib
import json
import os
from functools import cache
from typing import Any

from sandrun.engine.resuming.definitions import Definitions
from sandrun.engine.run import Run
from sandrun.engine.scope import Scope
from sandrun.text import digest, to_bytes
from sandrun.workflow.outline import Place
from sandrun.workflow.templates import Read


def fingerprint(run: Run, place: Place, scope: Scope, whole: bool) -> str:
    reads = {read[:2] for read in run.definitions.template_reads(place, whole)}
    values = [_value_of(read, run, scope) for read in sorted(reads) if read[0] in ("inputs", "env", "run", "index")]
    folder = os.path.relpath(scope.cwd, run.directory)
    read = run.recorder.masker.mask_as_format_1([values, dict(scope.env), folder])
    return digest(scope.basis, _definition(run.definitions, place, whole), read)


def item_name(run: Run, item: Any) -> str:
    return hashlib.sha256(to_bytes(json.dumps(run.recorder.masker.mask_as_format_1(item)))).hexdigest()[:16]


@cache
def _definition(definitions: Definitions, place: Place, whole: bool) -> str:
    return digest(*definitions.as_data(place, whole, lambda inner: _definition(definitions, inner, True)))


def _value_of(read: Read, run: Run, scope: Scope) -> Any:
    match read:
        case ("inputs", name) if name in run.inputs:
            return run.inputs[name]
        case ("inputs", *_):
            return dict(run.inputs)
        case ("env", name) if name != "get":
            return scope.env.get(name, os.environ.get(name))
        case ("env", *_):
            return sorted(scope.whole_env.items())
        case ("run", "attempt") | ("run",):
            return run.attempt
        case ("index", *_):
            return scope.loop_names.get("index")
    return None

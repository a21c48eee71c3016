"""Takes an execution's result from an earlier attempt, if nothing that it rests on has changed."""

import hashlib
import os
from dataclasses import replace
from time import time
from typing import Any

from sandrun.engine.results import Result
from sandrun.engine.resuming.history import Record
from sandrun.engine.run import Run
from sandrun.engine.scope import Scope
from sandrun.errors import Failure, RecordError
from sandrun.events import NodeFinished, Notice, Role, change_error_text
from sandrun.masking import MissingSecret
from sandrun.nodes.step import Facts
from sandrun.text import digest, to_bytes
from sandrun.workflow.outline import Place
from sandrun.workflow.templates import Read


def fingerprint(run: Run, place: Place, scope: Scope, whole: bool) -> str:
    """Secrets count by name: a digest of their values would store a way to guess them, and a new key is no edit."""
    values = [_value_of(read, run, scope) for read in run.definitions.outside_reads(place, whole)]
    folder = "." if scope.cwd is run.directory else os.path.relpath(scope.cwd, run.directory)
    read = run.recorder.masker.mask([values, dict(scope.env), folder])
    return digest(scope.basis, run.definitions.digest(place, whole), read)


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


def value_digest(run: Run, value: Any) -> str:
    """The same whether the value is in memory or in a file."""
    summed = hashlib.sha256()
    try:
        for chunk in run.recorder.as_masked_json(value):
            summed.update(to_bytes(chunk))
    except RecordError:
        return digest(run.attempt)
    return summed.hexdigest()


def restore(run: Run, place: Place, scope: Scope, role: Role, kind: str, result: Result) -> bool:
    """Fill `result` and the results inside it from the record, and say so in this attempt's events."""
    record = run.history.records.get(place.id + scope.key_suffix)
    if record is None or not _may_reuse(record, run, place, scope, role, kind):
        return False
    events: list[NodeFinished] = []
    inner: dict[str, Result] = {}
    old_suffix = record.event.path.removeprefix(place.id)
    try:
        restored = _rebuild(run, record, events, inner)
    except MissingSecret as missing:
        if not record.children:  # Those inside it get their own chance.
            run.recorder.emit(Notice(message=f"it runs again, as {missing}", path=place.id + scope.path_suffix))
        return False
    vars(result).update(vars(restored), index=result.index, item=result.item)
    scope.results.update({node_id: each for node_id, each in inner.items() if node_id != place.id})
    events[-1] = replace(events[-1], parent=scope.parent.key, section=scope.section, index=result.index)
    for event in events:
        # An item may have moved in its list.
        path = event.node + scope.path_suffix + event.path.removeprefix(event.node + old_suffix)
        run.recorder.emit(replace(event, path=path, reused=event.status != "skipped", time=time()))
    return True


def _may_reuse(record: Record, run: Run, place: Place, scope: Scope, role: Role, kind: str) -> bool:
    event = record.event
    succeeded = event.status == "succeeded"
    # A loop is gone through again, and reuses its items or rounds one by one.
    if not record.is_settled or event.kind != kind or kind == "for_each" or (kind == "repeat" and succeeded):
        return False
    must_run = scope.always_run or (role != "round" and run.definitions.has_always_run(place))
    if must_run and not run.is_rehearsal:
        return False
    return event.fingerprint == fingerprint(run, place, scope, whole=rests_on_whole(event.status, kind))


def rests_on_whole(status: str, kind: str) -> bool:
    """Whether an ending depends on the keys that only steer a node, such as its clocks and `worktree`."""
    return status != "succeeded" or kind == "worktree"


def _rebuild(run: Run, record: Record, events: list[NodeFinished], visible: dict[str, Result]) -> Result:
    """Adds the events innermost first, and to `visible` the results that later nodes may read by id."""
    rounds = [child for child in record.children if child.event.role == "round"]
    children = [
        _rebuild(
            run,
            child,
            events,
            visible if child.event.role in ("node", "work") or (rounds and child is rounds[-1]) else {},
        )
        for child in record.children
    ]
    unmask = run.recorder.masker.unmask
    event = record.event
    error = event.error and change_error_text(event.error, unmask)
    event = replace(event, output=unmask(event.output), item=unmask(event.item), error=error)
    events.append(event)
    result = Result(
        status=event.status,
        handled=event.handled,
        failure=Failure.recorded(error) if error else None,
        facts=Facts(**{name: getattr(event, name) for name in vars(Facts())}),
        changes=event.changes,
        items=sorted(children, key=lambda item: item.index or 0) if event.kind == "for_each" else None,
        index=event.index,
        item=event.item,
        stamp=event.stamp,
        reused=True,
    )
    if event.has_output:
        result.output = event.output_file or event.output
    visible[event.node] = result
    return result

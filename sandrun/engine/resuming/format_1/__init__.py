"""All that only a record of format 1 needs, so that its work is reused. Release 0.3 and those before it wrote those.

The digests here must come out as they did then. Up to 0.2, an execution has one `fingerprint`; in 0.3 it has `saw`,
in which its agent and model counted. In place of snapshots, 0.3 noted each tree's commit and its dirty files.
"""

import hashlib
import json
import os
import stat
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from sandrun.engine.context import AttemptContext
from sandrun.engine.resuming.definitions import Definitions, spec_as_data
from sandrun.engine.scope import Scope
from sandrun.errors import GitError
from sandrun.events import NodeFinished, Snapshot, Stored
from sandrun.git.layout import repository_of
from sandrun.records.files import read_value
from sandrun.text import digest, to_bytes
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.templates import Read


class _Definitions(Definitions):
    """Who did the work was a part of its definition."""

    def _keys_of_the_worker(self, node: GraphNode) -> set[str]:
        return set()

    def _worker(self, node: GraphNode) -> Any:
        return spec_as_data(node.graph.workflow.providers.get(node.spec.provider or ""), set())

    def _providers_that_count(self, node: GraphNode) -> list[str]:
        return node.providers


_definitions = cache(_Definitions)


def is_in_record(attempt: AttemptContext) -> bool:
    return any(each.format == 1 for each in attempt.history.attempts)


def premises(attempt: AttemptContext, node: GraphNode, scope: Scope, whole: bool) -> dict[str, str]:
    """What 0.3 would record as `saw`."""
    file = replace(scope.file, definitions=_definitions(attempt.loaded))
    return attempt.premises.of(node, replace(scope, file=file), whole)


def fingerprint(attempt: AttemptContext, node: GraphNode, scope: Scope, whole: bool) -> str:
    definitions = _definitions(attempt.loaded)
    reads = {read[:2] for read in definitions.template_reads(node, whole)}
    values = [_value_of(read, attempt, scope) for read in sorted(reads) if read[0] in ("inputs", "env", "run", "index")]
    folder = _folder_of(attempt, scope)
    read = attempt.recorder.masker.mask_as_format_1([values, dict(scope.env), folder])
    return digest(scope.upstream_version, _definition(definitions, node, whole), read)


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


def tree_of(attempt: AttemptContext, event: NodeFinished) -> str | None:
    """Up to 0.2, a command or an agent did not name the tree that it ran in."""
    if event.saw is not None or event.kind not in ("agent", "run"):
        return None
    folders = attempt.worktrees.folders_by_key
    around = (folders.get(key) for key in (*attempt.history.around(event.key), None))
    return min(next(filter(None, around), ()), default=None) or repository_of(attempt.directory)


async def changed_files(attempt: AttemptContext, now: Snapshot) -> tuple[Snapshot | None, list[str]]:
    """Where the tree stood, if that was noted, and the files that differ from what the record says of them."""
    tree = now.repository
    if not is_in_record(attempt):
        return None, []
    note, noted = _last_note(attempt, tree)
    if note is None:  # All that is known is how its nodes left the files that they edited.
        records = sorted(attempt.history.records.values(), key=lambda record: record.order)
        noted = {
            each.path: each.after for record in records for each in record.event.changes if each.repository == tree
        }
    contents = await attempt.snapshots.contents(now)
    changed = [path for path, old in noted.items() if old != contents.get(path) and not _is_as_noted(tree, path, old)]
    if note is None:
        return None, changed
    committed: dict[str, str] = {}
    with suppress(GitError):
        committed = await attempt.git.files_in(tree, note["commit"]) if note["commit"] else {}
    changed += {path for path, _ in committed.items() ^ contents.items()} - noted.keys()
    return Snapshot(tree, "", note["commit"], note.get("branch")), changed


def _last_note(attempt: AttemptContext, tree: str) -> tuple[dict[str, Any] | None, dict[str, str | None]]:
    """How the last attempt left the tree, and the content of its dirty files. Each note builds on the one before."""
    folder, note = attempt.recorder.folder, None
    dirty: dict[str, Any] = {}
    with folder.journal.open("rb") as journal:
        for event in (json.loads(line) for line in journal if line.endswith(b"\n")):
            if event["type"] == "node_started" and event["kind"] in ("agent", "run", "worktree"):
                note = None
            if event["type"] not in ("tree_noted", "tree_left") or event["tree"]["repository"] != tree:
                continue
            if event.get("no_longer_dirty") is None:
                dirty = {}
            listed = event.get("dirty_file")
            dirty |= read_value(folder.path, Stored(**listed)) if listed else event["tree"]["dirty"]
            for path in event.get("no_longer_dirty") or ():
                dirty.pop(path, None)
            if event["type"] == "tree_left":
                note = event["tree"]
                attempt.snapshots.sorter.own_files[tree].update(event["own_files"])
    return note, {path: on_disk for path, (_, on_disk) in dirty.items()}


def _is_as_noted(tree: str, path: str, noted: str | None) -> bool:
    """A file was named by its time, or by the hash of its bytes with no filter of git's."""
    file = Path(tree, path)
    try:
        about = file.lstat()
        if noted in (f"secret:{about.st_mtime_ns}", f"100644:{about.st_size}-{about.st_mtime_ns}"):
            return True
        if not stat.S_ISREG(about.st_mode):
            return stat.S_ISDIR(about.st_mode) and (noted or "").startswith("160000")
        data = file.read_bytes()
    except OSError:
        return noted is None
    blob = b"blob %d\0" % len(data) + data
    return (noted or "").partition(":")[2] in (hashlib.sha1(blob).hexdigest(), hashlib.sha256(blob).hexdigest())

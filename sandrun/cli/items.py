"""`items`: lists what is remembered of a backlog, and reopens or skips its items."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Option

from sandrun.attempt.preflight import load_checked
from sandrun.cli.exits import SECRETS
from sandrun.cli.flags import FileArgument, JsonFlag
from sandrun.errors import UsageError
from sandrun.execution_id import ExecutionId, Item, ends_in_item, spell_key, without_labels
from sandrun.records.memory import Entry, Memory, Row
from sandrun.records.store import Store
from sandrun.report.memory import memory_json, path_of, put_memory
from sandrun.report.output import put_json
from sandrun.report.terminal import say
from sandrun.text import plural, some, suggest
from sandrun.workflow.options import Overrides

Place = tuple[str, str]
"""An item's backlog and key."""


def items(
    file: FileArgument,
    json: JsonFlag = False,
    reopen: Annotated[
        list[str] | None, Option(metavar="KEY", help="Have the next run take it again; `all` is every one that failed.")
    ] = None,
    skip: Annotated[list[str] | None, Option(metavar="KEY", help="Have no run take it, until it is reopened.")] = None,
) -> None:
    """List what is remembered of a backlog's items.

    It is the memory of FILE's `once_per` nodes in this repository. If it has several, write a key as 'NODE[KEY]'.

    \b
    Examples:
      sandrun items backlog.yaml
      sandrun items backlog.yaml --reopen 14 --skip 15
    """

    loaded = load_checked(file, Overrides(), is_to_run=False)
    backlogs = [node.id for node in loaded.graph.root.walk() if node.spec.once_per]
    with closing(Memory(Store(), loaded.path, Path.cwd())) as memory:
        memory.verify()
        if not (backlogs or memory.file.exists()):
            raise UsageError(f"{file} has no `once_per`, so its items are not remembered; `sandrun show` lists a run's")
        if reopen or skip:
            say(_change(memory, backlogs, reopen or [], skip or []))
        if json:
            put_json(memory_json(memory))
        elif not (reopen or skip):
            put_memory(memory, str(file))


def _change(memory: Memory, backlogs: list[str], reopen: list[str], skip: list[str]) -> str:
    """Reopens and skips the items, all or none. Returns what it did."""

    with memory.transaction():
        rows = {(row.backlog, row.key): row for row in memory.rows()}
        to_reopen = [_find(name, rows) for name in reopen if name != "all"]
        if "all" in reopen:
            to_reopen += [place for place, row in rows.items() if _has_failed(memory, row)]
        to_skip = [_find(name, rows, backlogs) for name in skip]
        for place in dict.fromkeys([*to_reopen, *to_skip]):
            entry = memory.entry_of(rows[place]) if place in rows else Entry(is_listed=False)
            if entry.state == "open" and (holder := memory.holder_of(entry.state, entry.run)):
                raise UsageError(f"run {holder} holds `{place[1]}`; wait for it to end, or `sandrun stop {holder}`")
            if place in to_skip:
                entry.state = "skipped"
            else:
                entry.reopen()
                entry.run = None
            memory.write(place[0], {place[1]: entry})
    reopened = [place[1] for place in dict.fromkeys(to_reopen) if place not in to_skip]
    skipped = [place[1] if place in rows else f"{place[1]} (not seen yet)" for place in dict.fromkeys(to_skip)]
    done = []
    if reopen:
        done.append(("Reopened", reopened))
    if skip:
        done.append(("Skipped", skipped))
    return "\n".join(f"{verb} {plural(len(keys), 'item')}: {some(keys)}".removesuffix(": ") for verb, keys in done)


def _has_failed(memory: Memory, row: Row) -> bool:
    if row.state == "open" and not memory.holder_of(row.state, row.run):
        return memory.entry_of(row).progress.failures > 0
    return row.state == "parked"


def _find(name: str, rows: dict[Place, Row], new_in: list[str] | None = None) -> Place:
    """`name` is a key, as it is or as it is shown, or an item's path. A new key is for the one backlog of `new_in`."""

    path = without_labels(name)
    found = [place for place, row in rows.items() if row.key in (name, spell_key(name))]
    if ends_in_item(path) and not found:
        found = [place for place, row in rows.items() if path_of(row) == path]
    if len(found) > 1:
        raise UsageError(f"several backlogs have `{name}`; name one of {some([path_of(rows[each]) for each in found])}")
    if found:
        return found[0]
    if not new_in:
        raise UsageError(f"no item `{name}` is remembered; {suggest(name, [key for _, key in rows])}")
    if not name.strip() or SECRETS.mask_text(name) != name:
        raise UsageError("a key cannot be empty or hold a secret")
    match ExecutionId.parse(path):
        case ExecutionId(node=node, steps=(Item(name=key),)) if node in new_in:
            return node, spell_key(key)
    if len(new_in) > 1:
        raise UsageError(f"`{name}` has not been seen yet, so say whose it is, as in '{new_in[0]}[{name}]'")
    return new_in[0], spell_key(name)

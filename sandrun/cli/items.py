"""`items`: lists what is remembered of a backlog, and reopens or skips its items."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from sandrun.attempt.preflight import load_checked
from sandrun.cli.exits import SECRETS
from sandrun.cli.flags import FileArgument, JsonFlag
from sandrun.errors import UsageError
from sandrun.events import RESULT_FORMAT
from sandrun.execution_id import ExecutionId, Item, ends_in_item, node_of, spell_key, without_labels
from sandrun.records.memory import Entry, Memory, Row
from sandrun.records.store import Store
from sandrun.report.summary import put_json
from sandrun.report.tables import HEADINGS, describe_work, put_table, shortened
from sandrun.report.terminal import put_text, say
from sandrun.report.words import describe_cost, usage_json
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
            backlog, key = place
            entry = Entry(is_listed=False)
            if place in rows:
                entry = memory.entry_of(rows[place])
            holder = memory.holder_of(entry.state, entry.run)
            if holder and entry.state == "open":
                raise UsageError(f"run {holder} holds `{key}`; wait for it to end, or `sandrun stop {holder}`")
            if place in to_skip:
                entry.state = "skipped"
            else:
                entry.reopen()
                entry.run = None
            memory.write(backlog, {key: entry})
    lines = []
    if reopen:
        lines.append(_describe_change("Reopened", [place for place in to_reopen if place not in to_skip], rows))
    if skip:
        lines.append(_describe_change("Skipped", to_skip, rows))
    return "\n".join(lines)


def _describe_change(verb: str, places: list[Place], rows: dict[Place, Row]) -> str:
    keys = []
    for backlog, key in dict.fromkeys(places):
        if (backlog, key) in rows:
            keys.append(key)
        else:
            keys.append(f"{key} (not seen yet)")
    return f"{verb} {plural(len(keys), 'item')}: {some(keys)}".removesuffix(": ")


def _has_failed(memory: Memory, row: Row) -> bool:
    """Tells whether `--reopen all` takes the item: it is parked, or has failed before and no run is working on it."""
    if row.state == "open" and not memory.holder_of(row.state, row.run):
        return memory.entry_of(row).progress.failures > 0
    return row.state == "parked"


def _find(name: str, rows: dict[Place, Row], new_in: list[str] | None = None) -> Place:
    """Returns the item that `name` means: a key, as it is or as it is shown, or an item's path.

    An item that is not remembered is refused, unless `new_in` lists the backlogs to which it may be added.
    """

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


_MOST_FINISHED = 1000


def path_of(row: Row) -> str:
    return f"{_shown_backlog(row.backlog)}[{row.key}]"


@cache
def _shown_backlog(backlog: str) -> str:
    """Returns a backlog's id as it is shown. An enclosing item appears as its key, or else as its value's digest."""
    parsed = ExecutionId.parse(backlog)
    return parsed.node + "".join(f"[{item.key or item.name}]" for item in parsed.items)


def _state_now(memory: Memory, row: Row) -> str:
    """Returns the stored state, but "held" for an open item that is left to a run which is still live."""
    if row.state == "open" and memory.holder_of(row.state, row.run):
        return "held"
    return row.state


def memory_json(memory: Memory) -> dict[str, Any]:
    def item_json(row: Row) -> dict[str, Any]:
        entry = memory.entry_of(row)
        return {
            "node": node_of(row.backlog),
            "key": row.key,
            "path": path_of(row),
            "name": row.name,
            "state": _state_now(memory, row),
            "listed": entry.is_listed,
            "run_id": row.run,
            "failures": entry.progress.failures,
            "branch": row.branch,
            "commit": row.commit,
            "worktrees": _kept_folders(memory, row),
            "usage": usage_json(entry.usage),
            "note": row.note,
        }

    return {"format": RESULT_FORMAT, "memory": str(memory.file), "items": list(map(item_json, memory.rows()))}


def _kept_folders(memory: Memory, row: Row) -> list[str]:
    return [folder for folder, _ in memory.entry_of(row).progress.worktrees.values() if os.path.isdir(folder)]


def put_memory(memory: Memory, file: str) -> None:
    """Prints the table of items. Finished ones come first, so that those which need a person stay on the screen."""
    rows, left_out = memory.rows_to_show(_MOST_FINISHED)
    if not rows:
        put_text(f"No item of {file} is remembered for this repository yet.")
        return
    has_one_backlog = len({row.backlog for row in rows}) == 1
    table = []
    states: Counter[str] = Counter()
    parked = []
    for row in rows:
        key = row.key if has_one_backlog else path_of(row)
        state = _state_now(memory, row)
        states[state] += 1
        note = row.note
        if not row.is_listed and state != "skipped":
            note = f"(no longer listed) {note}"
        cost = describe_cost(memory.decode_usage(row.usage))
        table.append([key, row.name, state, describe_work(row.branch, row.commit), cost, shortened(note)])
        if state == "parked" and row.is_listed:
            parked.append((key, row))
    put_table(["KEY", *HEADINGS[1:]], table)
    put_text("\n" + ", ".join(f"{count:,} {state}" for state, count in states.items()))
    if left_out:
        put_text(f"Not shown: {plural(left_out, 'older finished item')}. --json lists them all.")
    if parked:
        put_text("\n" + "\n".join(_advice_on_parked(memory, parked, f"sandrun items {shlex.quote(file)}")))


def _advice_on_parked(memory: Memory, parked: list[tuple[str, Row]], command: str) -> Iterator[str]:
    """Yields the lines that tell the user how to finish, reopen or skip a parked item."""
    folders = [f"  {name}: {folder}" for name, row in parked for folder in _kept_folders(memory, row)]
    if folders:
        yield "To finish a parked item by hand, edit the files in its worktree. The next run goes on from there."
        yield from folders
    example = shlex.quote(parked[0][0])
    yield f"To have it tried again:          {command} --reopen {example}"
    yield f"If it is settled some other way: {command} --skip {example}"

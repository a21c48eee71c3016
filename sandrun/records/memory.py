"""A backlog's memory: what became of each item of a `once_per`, over all runs.

There is one SQLite file for each workflow file and repository. It lies apart from the records, so `clean` forgets
nothing. Each write is a transaction, and a run reads only the keys of its list, however many are remembered. A file
is only ever put in place whole, so one that is empty or cut short is damaged, and is refused as it is.

An entry names the run that took the item last. That run holds the item for as long as it is live, so a hold needs no
lock of its own and ends with a kill.
"""

import json
import os
import shlex
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

from sandrun.disk import PRIVATE_FOLDER, make_ignored_folder
from sandrun.errors import RecordAccessError
from sandrun.event_values import Usage
from sandrun.events import ItemState
from sandrun.git.layout import layout_of, repository_of
from sandrun.records.store import Store
from sandrun.text import digest

MEMORY_FORMAT = 1
_BUSY_SECONDS = 30
_IS_FINISHED = "state IN ('done', 'skipped')"
_SCHEMA = f"""
    PRAGMA user_version = {MEMORY_FORMAT};
    CREATE TABLE items (
        backlog TEXT NOT NULL,
        key TEXT NOT NULL,
        name TEXT NOT NULL,
        state TEXT NOT NULL CHECK (
            state = 'done' OR state = 'open' OR state = 'waiting' OR state = 'parked' OR state = 'skipped'
        ),
        run TEXT,
        is_listed INTEGER NOT NULL,
        branch TEXT,
        commit_id TEXT,
        note TEXT NOT NULL,
        usage TEXT NOT NULL,
        progress TEXT NOT NULL,
        UNIQUE (backlog, key)
    );
"""


@dataclass(eq=False, repr=False)
class FinishedStep:
    """A node of an item that no later run may do again: a worktree that has committed, or an act."""

    run: str
    results: dict[str, dict[str, Any]]
    """What templates read of it and of the nodes inside it, by id."""
    is_worktree: bool = False
    commits: list[str] = field(default_factory=list)
    landing: tuple[str, str] | None = None
    """The repository and branch that have yet to get its commits. It is finished only once they have."""
    branch: tuple[str, str] | None = None
    """The repository and branch that have its commits, if it merges nowhere."""


@dataclass(eq=False, repr=False)
class FinishedLeaf:
    """An agent or a command that has succeeded in an item which has not."""

    run: str
    result: dict[str, Any]
    """What templates read of it."""
    worktree: str | None = None
    dependencies: str = ""
    """A digest of its definition and of the values that it read."""
    is_editing: bool = False
    """The leaf is an editing agent in a worktree. Its work is in the files, whatever has changed around it."""
    changes: list[dict[str, Any]] = field(default_factory=list)
    move: dict[str, Any] | None = None
    """With `changes`, what a command did to HEAD and to the files. One that changed either is not used as a check."""


@dataclass(eq=False, repr=False)
class Progress:
    """What the next run needs in order to go on with an item. Each key is that of an execution in the item."""

    value: str | None = None
    """A digest of the item's value when it was last taken."""
    failures: int = 0
    """How often the item has failed through its own fault, since it was reopened or its value changed."""
    is_reopened: bool = False
    worktrees: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The folder and the branch of each worktree that is kept, by key."""
    files: str | None = None
    """A digest of the files in those folders when the item last failed or was cut off."""
    edited_by_hand: str | None = None
    """The kept worktree that a person has edited, until an agent works there again."""
    leaves: dict[str, FinishedLeaf] = field(default_factory=dict)
    """The agents and commands that have succeeded, by their key without rounds."""
    edits: dict[str, dict[str, list[dict[str, Any]]]] = field(default_factory=dict)
    """The changes that each agent has made to files, by the same key and then by run."""
    steps: dict[str, FinishedStep] = field(default_factory=dict)
    """The steps that are finished, by key."""
    acts_under_way: list[str] = field(default_factory=list)
    """The paths of the nodes that are not idempotent, and that have begun but not ended well."""

    def keep_only_edits(self) -> None:
        """Forgets all leaves but the editing agents, once a person has reopened the item or edited its files.

        The other leaves may then give another result, so they must run again.
        """
        self.leaves = {key: leaf for key, leaf in self.leaves.items() if leaf.is_editing}


@dataclass(eq=False, repr=False)
class Entry:
    """What is remembered of one item. All its text is masked."""

    name: str = ""
    state: ItemState = "open"
    run: str | None = None
    is_listed: bool = True
    """The item was in the latest list."""
    branch: str | None = None
    commit: str | None = None
    note: str = ""
    """The cause of its last failure, or its last words."""
    usage: Usage = field(default_factory=Usage)
    """What the item has used over all runs."""
    progress: Progress = field(default_factory=Progress)

    def reopen(self) -> None:
        self.state = "open"
        self.progress.failures = 0
        self.progress.is_reopened = True
        self.progress.acts_under_way = []
        self.progress.keep_only_edits()


class Row(NamedTuple):
    """An entry as it is stored. `usage` and `progress` are still JSON, which a long listing need not decode."""

    backlog: str
    """The node's id, with the items that it is inside."""
    key: str
    name: str
    state: ItemState
    run: str | None
    is_listed: bool
    branch: str | None
    commit: str | None
    note: str
    usage: str
    progress: str


class Memory:
    """One file of remembered items. Every method raises RecordAccessError, and only a write makes the file."""

    def __init__(self, store: Store, workflow: Path, directory: Path) -> None:
        self._store = store
        self.file = store.home / "backlogs" / f"{digest(*_identity(workflow, directory))}.sqlite"
        self._connection: sqlite3.Connection | None = None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def verify(self) -> None:
        """Refuses a damaged file. A lookup in one might find nothing, and finished work would be paid for again."""
        if not os.path.lexists(self.file):
            return
        with self._connected() as connection:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > MEMORY_FORMAT:
                raise RecordAccessError(f"{self.file} has memory format {version}; upgrade sandrun to open it")
            if version != MEMORY_FORMAT or connection.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
                raise self._damaged()
            (page_bytes,) = connection.execute("PRAGMA page_size").fetchone()
            if self.file.stat().st_size % page_bytes:  # SQLite would read the end of the last page as zeros.
                raise self._damaged()

    def rows(self) -> list[Row]:
        """Returns all items, in the order in which they were first seen."""
        return self._select("ORDER BY rowid")

    def rows_to_show(self, most_finished: int) -> tuple[list[Row], int]:
        """Returns the newest finished items and then all others, with the number that this leaves out."""
        finished = self._select(f"WHERE {_IS_FINISHED} ORDER BY rowid DESC LIMIT {most_finished}")
        rows = [*reversed(finished), *self._select(f"WHERE NOT {_IS_FINISHED} ORDER BY rowid")]
        if len(finished) < most_finished:
            return rows, 0
        with self._connected() as connection:
            (total,) = connection.execute("SELECT count(*) FROM items").fetchone()
        return rows, total - len(rows)

    def read(self, backlog: str, key: str) -> Entry | None:
        found = self._select("WHERE backlog = ? AND key = ?", backlog, key)
        return self.entry_of(found[0]) if found else None

    def read_unfinished(self, backlog: str) -> dict[str, Entry]:
        rows = self._select(f"WHERE backlog = ? AND NOT {_IS_FINISHED}", backlog)
        return {row.key: self.entry_of(row) for row in rows}

    def states_of(self, backlog: str, keys: Iterable[str]) -> dict[str, tuple[ItemState, str | None]]:
        """Returns the state and the run of each of these items that is remembered."""
        if not os.path.lexists(self.file):
            return {}
        query = "SELECT key, state, run FROM items WHERE backlog = ? AND key IN (SELECT value FROM json_each(?))"
        with self._connected() as connection:
            found = connection.execute(query, (backlog, json.dumps(list(keys), ensure_ascii=False)))
            return {key: (state, run) for key, state, run in found}

    def write(self, backlog: str, entries: Mapping[str, Entry]) -> None:
        rows = [_as_row(backlog, key, entry) for key, entry in entries.items()]
        query = f"""
            INSERT INTO items VALUES ({", ".join("?" * len(Row._fields))})
            ON CONFLICT (backlog, key) DO UPDATE
            SET (name, state, run, is_listed, branch, commit_id, note, usage, progress) = (
                excluded.name, excluded.state, excluded.run, excluded.is_listed, excluded.branch, excluded.commit_id,
                excluded.note, excluded.usage, excluded.progress
            )
        """
        with self._connected() as connection:
            connection.executemany(query, rows)

    def forget(self, backlog: str, keys: Iterable[str]) -> None:
        with self._connected() as connection:
            connection.executemany("DELETE FROM items WHERE backlog = ? AND key = ?", ((backlog, key) for key in keys))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Wraps reads and the writes that depend on them. It blocks other processes, so nothing in it may wait."""
        with self._connected() as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    def holder_of(self, state: ItemState, run: str | None) -> str | None:
        """Returns `run` if it still holds the item: it is live, or the item waits and the run's record still exists."""
        if run is None or state not in ("open", "waiting"):
            return None
        folder = self._store.folder(run)
        if folder.is_live() or (state == "waiting" and folder.journal.exists()):
            return run
        return None

    def entry_of(self, row: Row) -> Entry:
        try:
            progress = Progress(**json.loads(row.progress))
            stored_steps: dict[str, Any] = progress.steps
            progress.steps = {key: FinishedStep(**step) for key, step in stored_steps.items()}
            stored_leaves: dict[str, Any] = progress.leaves
            progress.leaves = {key: FinishedLeaf(**leaf) for key, leaf in stored_leaves.items()}
        except (ValueError, TypeError, AttributeError):
            raise self._damaged() from None
        usage = self.decode_usage(row.usage)
        return Entry(
            row.name, row.state, row.run, bool(row.is_listed), row.branch, row.commit, row.note, usage, progress
        )

    def decode_usage(self, stored: str) -> Usage:
        try:
            return Usage(**json.loads(stored))
        except (ValueError, TypeError):
            raise self._damaged() from None

    def _select(self, condition: str, *values: str) -> list[Row]:
        if not os.path.lexists(self.file):
            return []
        with self._connected() as connection:
            return list(map(Row._make, connection.execute(f"SELECT * FROM items {condition}", values)))

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._connection is None:
                if not os.path.lexists(self.file):
                    self._create()
                address = f"{self.file.as_uri()}?mode=rw"
                self._connection = sqlite3.connect(address, timeout=_BUSY_SECONDS, isolation_level=None, uri=True)
            yield self._connection
        except OSError as error:
            raise self._unusable(error.strerror) from None
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            # A missing table or text that is not UTF-8 is an OperationalError too, but has no code of its own.
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
            if isinstance(error, sqlite3.OperationalError) and code != sqlite3.SQLITE_ERROR:
                raise self._unusable(str(error)) from None
            raise self._damaged() from None

    def _create(self) -> None:
        self._store.home.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        make_ignored_folder(self.file.parent)
        with NamedTemporaryFile(dir=self.file.parent, prefix=".new-") as draft:
            with closing(sqlite3.connect(draft.name)) as connection:
                connection.executescript(_SCHEMA)
            with suppress(FileExistsError):  # Another run was quicker.
                os.link(draft.name, self.file)

    def _unusable(self, reason: str | None) -> RecordAccessError:
        return RecordAccessError(f"the backlog's memory {self.file} cannot be used: {reason}")

    def _damaged(self) -> RecordAccessError:
        move = shlex.join(["mv", str(self.file), f"{self.file}.damaged"])
        return RecordAccessError(
            f"the backlog's memory {self.file} is damaged, and is left as it is; put back a copy of it, "
            f"or move it aside to have every item taken again:\n{move}"
        )


def _identity(workflow: Path, directory: Path) -> tuple[str, str]:
    """Returns the repository and the workflow file, which together name a memory.

    All worktrees of a repository give the same pair, and so do all spellings of a path.
    """
    workflow = workflow.resolve()
    tree = repository_of(directory)
    if tree is None:
        return "", str(workflow)
    if workflow.is_relative_to(tree):
        workflow = workflow.relative_to(tree)
    return str(layout_of(tree).common), str(workflow)


def _as_row(backlog: str, key: str, entry: Entry) -> Row:
    # Zeros are the defaults, and are left out. A price of zero is not the same as none.
    usage = json.dumps({name: value for name, value in asdict(entry.usage).items() if value or name == "usd"})
    # Nothing is left to go on with in a finished item, and most entries are such.
    progress = "{}" if entry.state == "done" else json.dumps(asdict(entry.progress))
    return Row(
        backlog, key, entry.name, entry.state, entry.run, entry.is_listed, entry.branch, entry.commit, entry.note,
        usage, progress,
    )  # fmt: skip

"""Finished work is final: a resume does not do it again for an edited workflow, a new value or a changed tree."""

from collections.abc import Mapping
from enum import Flag, auto

from sandrun.engine.definitions import is_act
from sandrun.engine.history import History, Record, edits_of
from sandrun.records.state import WorktreeRecords
from sandrun.workflow.graph import GraphNode


class Outlasts(Flag):
    """These flags name the changes that do not make a result run again."""

    NOTHING = 0
    NEW_INPUTS = auto()
    """Its prompt, command or schema has changed, or a value that it reads."""
    NEW_NEEDS = auto()
    """Work before it is done again."""
    LOST_WORK = auto()
    """Its edits, its commit or its files are gone."""
    OUTSIDE_CHANGES = auto()
    """Its tree has changed in any other way."""


_CHANGES_TO_THE_WORKFLOW = Outlasts.NEW_INPUTS | Outlasts.NEW_NEEDS


class Finality:
    """This works out which changes each finished item, round or worktree outlasts."""

    def __init__(self, history: History, nodes: Mapping[str, GraphNode], worktrees: WorktreeRecords) -> None:
        self._history = history
        self._nodes = nodes
        self._finished_worktrees = {each.opened.key for each in worktrees.by_folder.values() if each.finished}
        self.warned_nodes: set[str] = set()
        """The user has been told that a change did not reach the finished work of these nodes."""
        self._known: dict[Record, Outlasts] = {}

    def of(self, key: str) -> Outlasts:
        """An execution is as final as those around it."""
        outlasts = Outlasts.NOTHING
        for each in (key, *self._history.executions.around(key)):
            record = self._history.last_resolved.get(each)
            if record:
                outlasts |= self.of_record(record)
        return outlasts

    def of_record(self, record: Record) -> Outlasts:
        if record.event.role not in ("item", "round") and not self._is_finished_worktree(record):
            return Outlasts.NOTHING
        if record not in self._known:
            self._known[record] = self._work_out(record)
        return self._known[record]

    def _work_out(self, record: Record) -> Outlasts:
        if self._is_finished_worktree(record):
            return ~Outlasts.NOTHING
        if record.event.role == "item" and record.event.status == "succeeded" and record.id.items[-1].key:
            return ~Outlasts.NOTHING  # A backlog's item is never taken again.
        inside = list(record.walk())
        has_committed = any(each.event.commits or each.event.move for each in inside)
        has_edited = has_committed or any(edits_of(each.event.kind, each.event.changes) for each in inside)
        if record.event.role == "round":
            if has_committed:
                return _CHANGES_TO_THE_WORKFLOW | Outlasts.LOST_WORK
            # A round that only judged, as a review does, has not seen work that is done anew.
            return _CHANGES_TO_THE_WORKFLOW if has_edited else Outlasts.NEW_INPUTS
        if record.event.status == "succeeded" and any(map(self._is_finished_worktree, inside)):
            return _CHANGES_TO_THE_WORKFLOW | Outlasts.OUTSIDE_CHANGES
        has_made_files = any(each.event.changes for each in inside if each.event.section != "check")
        if record.event.status == "succeeded" and (has_edited or has_made_files):
            return _CHANGES_TO_THE_WORKFLOW
        return _CHANGES_TO_THE_WORKFLOW if any(map(self._has_acted, inside)) else Outlasts.NOTHING

    def _is_finished_worktree(self, record: Record) -> bool:
        return record.event.status == "succeeded" and record.event.key in self._finished_worktrees

    def _has_acted(self, record: Record) -> bool:
        node = self._nodes.get(record.event.node)
        return node is not None and record.event.key in self._history.acts and is_act(node)

"""Finds the recorded work that is no longer there: edits, commits and expected files."""

import glob
from collections import defaultdict
from collections.abc import Iterable, Iterator

from sandrun.engine.context import AttemptContext
from sandrun.engine.resuming.acts import is_act
from sandrun.engine.resuming.decision import ChangedFile, edits_that_remain, is_still_there
from sandrun.engine.resuming.history import Record, edits_of
from sandrun.engine.resuming.sites import Site, Sites
from sandrun.events import FileChange, HeadMove, WorkDiscarded, WorkOutdated
from sandrun.git.caches import is_cache
from sandrun.git.copies import is_copy
from sandrun.git.lines import lines_in_git
from sandrun.git.worktrees import is_intact
from sandrun.text import some


def discarding(
    records: Iterable[Record], why: str, reason: str, sort: type[WorkDiscarded] = WorkDiscarded
) -> list[WorkDiscarded]:
    """The event that has them run again, if there are any."""
    events = {record.event.key: record.event for record in records}
    nodes = some(list(dict.fromkeys(event.path for event in events.values())))
    return [sort(keys=list(events), message=f"{why}, so these run again: {nodes}", reason=reason)] if events else []


async def lost_edits(attempt: AttemptContext, sites: Sites) -> list[WorkDiscarded]:
    lost: dict[Record, list[str]] = defaultdict(list)
    by_products: set[Record] = set()
    for tree, by_path in _edits(attempt).items():
        site, opened = await sites.of(tree), attempt.worktrees.by_folder.get(tree)
        paths = [path for path in by_path if not (site.branch and opened and is_copy(opened.worktree, path))]
        contents, changed = await sites.contents(site, paths), await sites.changed_files(site, paths)
        for path in filter(contents.__contains__, paths):
            remaining = edits_that_remain([change for change, _ in by_path[path]], contents[path], changed.get(path))
            for change, record in by_path[path][remaining:]:
                if change.before != change.after:
                    lost[record].append(path)
        by_products.update(record for record, paths in lost.items() if _are_by_products(record, paths, site))
    nodes = attempt.loaded.graph.nodes
    for record in by_products:
        if record.event.node in nodes and is_act(nodes[record.event.node]):
            del lost[record]
    files = list(dict.fromkeys(path for paths in lost.values() for path in paths))
    why = f"this run's changes to {some(files)} are no longer in the tree"
    return [
        *discarding((each for each in lost if each not in by_products), why, "its edits are gone"),
        *discarding(
            (each for each in lost if each in by_products), why, "the files that it made are gone", WorkOutdated
        ),
    ]


def _edits(attempt: AttemptContext) -> dict[str, dict[str, list[tuple[FileChange, Record]]]]:
    """By tree and path, oldest first."""
    edits: dict[str, dict[str, list[tuple[FileChange, Record]]]] = defaultdict(lambda: defaultdict(list))
    for record in sorted(attempt.history.records.values(), key=lambda record: record.order):
        if record.event.kind in ("agent", "run") and record.event.changes:
            stands = attempt.history.stands(record)
            for change in record.event.changes:
                if (stands or change.before == change.after) and (change.committed or not is_cache(change.path)):
                    edits[change.repository][change.path].append((change, record))
    return edits


def _are_by_products(record: Record, paths: list[str], site: Site) -> bool:
    """Files of a check, such as a report, that nobody has committed."""
    event, untracked = record.event, site.then.dirty if site.then and site.branch is None else {}
    has_edited = event.move or edits_of("run", event.changes)
    is_check = event.tree == site.repository and event.kind == "run" and not has_edited
    return is_check and all(path in untracked and untracked[path][0] is None for path in paths)


async def lost_commits(attempt: AttemptContext, sites: Sites) -> list[WorkDiscarded]:
    lost: list[Record] = []
    for tree, records in attempt.history.moves.items():
        site, left = await sites.of(tree), attempt.history.left.get(tree)
        if site.branch or site.now.commit is None:
            continue  # What counts there is whether the edits are on the branch.
        moves = [(record, move) for record in records if (move := record.event.move)]
        # With no note, the run may itself have deleted any branch but its last.
        for branch in dict.fromkeys([*left.tips, left.tree.branch] if left else [moves[-1][1].branch]):
            tip = await attempt.git.tip_of(tree, branch) if branch else site.now.commit
            if left and tip == (left.tips.get(branch) if branch else left.tree.commit):
                continue
            # Each commit builds on those before it, so the search ends at the newest that is there.
            for record, move in reversed(moves):
                if move.branch == branch and move.commit != move.old_commit:
                    if await sites.holds(tree, tip, move.commit) or await _is_there_by_content(
                        attempt, tree, tip, move
                    ):
                        break
                    lost += [record] if attempt.history.stands(record) else []
    return discarding(reversed(lost), "commits of this run are no longer on their branch", "its commit is gone")


async def _is_there_by_content(attempt: AttemptContext, tree: str, tip: str | None, move: HeadMove) -> bool:
    """As after a rebase, an amend or a squash."""
    contents = await attempt.trees.contents_in(tree, tip, [file.path for file in move.files])
    differing = [file for file in move.files if contents[file.path] != file.after]
    lines = await lines_in_git(attempt.git, tree, [contents[file.path] for file in differing])
    return bool(tip and move.files) and all(
        contents[file.path] in lines and is_still_there(file, ChangedFile(lines[contents[file.path]], False))
        for file in differing
    )


def lost_files(attempt: AttemptContext) -> Iterator[WorkDiscarded]:
    history = attempt.history
    gone = tuple(
        f"{glob.escape(folder)}/"
        for folder, each in attempt.worktrees.by_folder.items()
        if each.finished or not is_intact(each.worktree)
    )
    lost = [
        record
        for record in history.records.values()
        if record.event.status == "succeeded"
        if not all(
            each.startswith(gone) or next(glob.iglob(each, recursive=True), "") for each in record.event.expected_files
        )
    ]
    inside = [history.records[key] for each in lost for key in history.inside(each.event.key) if key in history.records]
    yield from discarding([*lost, *inside], "files that `expect.files` names are gone", "files that it made are gone")

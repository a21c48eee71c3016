"""Decides what a resume reuses, what runs again and when it is refused. The rule: a result holds only for what it saw.

Two things can outdate a result. What a node was given (its definition, values, the work before it) is compared by
`why_rerun`. What it found in a git tree is judged when that tree was changed between two attempts:

- an edit holds while it is still in the files (`edits_that_remain`), and a commit while it is on its branch;
- a check holds only for the files that it saw, so the last ones run again (`judge_change`);
- where neither reusing nor running again is clearly right, the resume is refused with an `Objection`.

Nothing here touches git, the disk or the clock. `plan.py` gathers the facts and carries the decisions out.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from sandrun.events import FileChange
from sandrun.execution_id import ExecutionId, Round
from sandrun.light_dataclasses import keyword_dataclass, light_dataclass
from sandrun.text import some

_CHANGED = {
    "definition": "its definition has changed",
    "needs": "something before it ran again",
    **dict.fromkeys(("cwd", "passed_cwd"), "its folder has changed"),
    "index": "its item has moved in the list",
    "attempt": "it reads the attempt's number",
    "environment": "it reads the whole environment, which has changed",
    "output": "a secret in its output has changed",
}


def is_from_a_node(premise: str) -> bool:
    """Whether it is another node's value: one that is read directly, or passed on in an input, `env` or `cwd`."""
    return premise.partition(".")[0] in ("nodes", "passed", "passed_env", "passed_cwd")


def why_rerun(then: Mapping[str, str], now: Mapping[str, str], *, heeds_nodes: bool = True) -> str | None:
    """Compares what an execution saw with what it would see now. `heeds_nodes` includes other nodes' values."""
    differing = [name for name in {**now, **then} if then.get(name) != now.get(name)]
    for name in sorted(differing, key=lambda name: name == "needs"):
        sort, _, rest = name.partition(".")
        if heeds_nodes or not is_from_a_node(name):
            named = dict.fromkeys(("inputs", "passed"), f"the input {rest}")
            named |= dict.fromkeys(("env", "passed_env"), f"the variable {rest}") | {"image": f"the image of `{rest}`"}
            return _CHANGED.get(name, f"{named.get(sort, f'`{name}`')} has changed")
    return None


@light_dataclass
class ChangedFile:
    """A file that was changed from outside the run."""

    lines: frozenset[int]
    is_edited_in_place: bool
    """As opposed to replaced through git, where the run's version may never have been the starting point."""


def edits_that_remain(edits: Sequence[FileChange], content: str | None, changed: ChangedFile | None) -> int:
    """How many of the run's edits to one file, counted from the first, are in the `content` that it has now."""
    if kept := max((count for count, edit in enumerate(edits, 1) if edit.after == content), default=0):
        return kept
    if any(content in (edit.before, edit.committed) for edit in edits):
        return 0
    if changed is None:
        return len(edits)  # A node of the run that failed, or was cut off, went on with it.
    there = (
        count for count, edit in enumerate(edits, 1) if edit.before != edit.after and is_still_there(edit, changed)
    )
    return max(there, default=0) if content else 0


def is_still_there(edit: FileChange, file: ChangedFile) -> bool:
    """That the file differs from what it was before the edit proves nothing: a pull does that too."""
    added, removed = (len(file.lines.intersection(lines)) for lines in (edit.added, edit.removed))
    if not edit.added:
        return not removed if edit.removed else file.is_edited_in_place
    if not file.is_edited_in_place:
        return 2 * added >= len(edit.added)
    was_written_over = edit.before is None or (bool(edit.removed) and not removed)
    return bool(added) or was_written_over


@keyword_dataclass
class Work:
    """A command, agent call or request that an earlier attempt finished."""

    id: ExecutionId
    path: str
    kind: str
    is_reused: bool = True
    """False if it seems set to run again anyway."""
    edits: frozenset[tuple[str, str | None]] = frozenset()
    """The files, with their new content. For a command, only tracked ones."""
    has_committed: bool = False
    has_switched: bool = False
    is_act: bool = False
    is_gate: bool = False
    """A `when` or an `until` depends on it."""
    always_runs: bool = False


@keyword_dataclass
class OutsideChange:
    """What was done to one tree between two attempts."""

    files: Sequence[str] = ()
    uncommitted: Sequence[str] = ()
    foreign: Sequence[str] = ()
    """Those of `files` that the run never edited."""


@light_dataclass
class Objection:
    message: str
    from_node: str
    """Running again from here would settle it."""


@dataclass
class Judgement:
    rechecks: list[Work] = field(default_factory=list)
    objections: list[Objection] = field(default_factory=list)


Follows = Callable[[str, str], bool]
"""Whether the workflow has the first node wait for the second."""


def judge_change(change: OutsideChange, works: Sequence[Work], acts: Sequence[Work], follows: Follows) -> Judgement:
    """`works` are those of the changed tree, in the order in which they ended. `acts` are all that the run reuses."""
    judgement = Judgement()
    checks = checks_among(works)
    edits = [work for work in works if work.kind == "agent" and work.is_reused and (work.edits or work.has_committed)]
    after_last_edit = works[works.index(edits[-1]) + 1 :] if edits else works
    judgement.rechecks = last_rounds([work for work in after_last_edit if work in checks])

    def object_to(work: Work | None, message: str, files: Sequence[str]) -> None:
        if work and files:
            judgement.objections.append(Objection(f"{work.path} {message}: {some(list(files))}", work.id.node))

    # An earlier round's check that comes after the edit in every round is made up for by the last round's.
    too_early = (
        work
        for work in works[: len(works) - len(after_last_edit)]
        if work in checks and work.kind == "run" and work.is_reused and not work.always_runs
        if not (follows(work.id.node, edits[-1].id.node) and _is_in_later_round(edits[-1], work))
    )
    if edits:
        message = f"checked the tree before {edits[-1].path} edited it, and has not seen the change to"
        object_to(next(too_early, None), message, change.foreign)
    commits = (work for work in reversed(works) if work.kind == "run" and work.has_committed and work.is_reused)
    object_to(next(commits, None), "has committed already, without the change to", change.uncommitted)
    message = "ran beside another command that edited, so it may have been a check, and has not seen the change to"
    object_to(_edited_side_by_side(after_last_edit), message, change.files)
    judgement.objections += objections_of_acts(acts, judgement.rechecks, follows)
    return judgement


def checks_among(works: Sequence[Work]) -> set[Work]:
    """A command that changed no tracked file, or an agent that changed nothing and whose answer steers the run."""
    # Who changed a file cannot be seen, so a command is also given the edits of an agent that worked beside it.
    agents_edits = frozenset().union(*(work.edits for work in works if work.kind == "agent"))
    return {
        work
        for work in works
        if not (work.is_act or work.has_committed or work.has_switched)
        if (work.kind == "run" and work.edits <= agents_edits)
        or (work.kind == "agent" and work.is_gate and not work.edits)
    }


def last_rounds(works: Iterable[Work]) -> list[Work]:
    """Of a node's rounds only the last says how things stand. What runs again anyway cannot count as the last."""
    return list({work.id.in_any_round if work.is_reused else work.id: work for work in works}.values())


def objections_of_acts(acts: Sequence[Work], reruns: Collection[Work], follows: Follows) -> list[Objection]:
    """For the first act that is among `reruns` or came after one of them."""
    for act in acts:
        for rerun in reruns:
            if act.id == rerun.id:
                return [Objection(f"{act.path} has acted already, and would again, as its work is gone", act.id.node)]
            if _is_in_later_round(act, rerun) or (not act.id.parting(rerun.id) and follows(act.id.node, rerun.id.node)):
                message = f"{act.path} has acted already, after {rerun.path}, which must run again"
                return [Objection(message, rerun.id.node)]
    return []


def _is_in_later_round(work: Work, other: Work) -> bool:
    mine, theirs = work.id.parting(other.id) or (None, None)
    return isinstance(mine, Round) and isinstance(theirs, Round) and mine.number > theirs.number


def _edited_side_by_side(works: Sequence[Work]) -> Work | None:
    """A command all of whose edits another node's command was seen to make too."""
    commands = [work for work in works if work.kind == "run" and work.is_reused and not work.has_committed]
    makers = Counter(edit for edit, _ in {(edit, work.id.node) for work in commands for edit in work.edits})
    return next((work for work in commands if work.edits and all(makers[edit] > 1 for edit in work.edits)), None)


@light_dataclass
class BranchChoice:
    """The last change of branch that a node made in a tree."""

    path: str
    old_branch: str | None
    branch: str | None
    is_reused: bool


def is_on_wrong_branch(now: str | None, left: str | None, choice: BranchChoice | None) -> bool:
    """`left` is the branch that the last attempt left the tree on. None is a detached HEAD, as a CI job may have."""
    if now == left:
        return False
    if choice is None:
        return now is not None
    return now != choice.branch and (choice.is_reused or now != choice.old_branch)

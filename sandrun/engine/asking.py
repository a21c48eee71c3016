"""Gets an `ask` node its answer: the one that was left for this very question, or one from the terminal."""

import asyncio
import math
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from sandrun.engine.concurrency import pausing
from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution
from sandrun.engine.scope import Scope
from sandrun.errors import GitError, RecordAccessError, RecordError
from sandrun.events import FileChange, QuestionAnswered, QuestionAsked, Snapshot, Worktree, masked
from sandrun.git.calls import Git, file_errors
from sandrun.git.layout import repository_of
from sandrun.masking import MissingSecret
from sandrun.nodes.contexts import limit
from sandrun.nodes.leaf import Waiting
from sandrun.records.answers import Answer, AnswerFiles, Person
from sandrun.records.files import DIFF_FILE
from sandrun.text import some


class Asking:
    def __init__(self, execution: NodeExecution, scope: Scope) -> None:
        self._execution, self._attempt, self._scope = execution, execution.attempt, scope
        self._recorder = execution.attempt.recorder
        self._answers = AnswerFiles(self._recorder.folder.path)

    async def ask(self, text: str, choices: Sequence[str]) -> Answer:
        """Raises Waiting if there is no answer yet."""
        question = await with_diff(self._execution, self._question(text, choices))
        self._recorder.emit(question)
        if question.tree:
            self._attempt.trees.own.add(question.tree)  # So that the next attempt sees what was changed there.
        answer = self._left_for(question)
        if answer is None and (person := self._attempt.options.person):
            with pausing(self._scope.stopwatches), suppress(TimeoutError):
                seconds = limit(self._execution.node.spec.timeout)
                async with person.turn(), asyncio.timeout(None if math.isinf(seconds) else seconds):
                    answer = await self._ask_in_person(person, question)
        if answer is None:
            raise Waiting
        self._recorder.emit(QuestionAnswered(**self._execution.identity, id=question.id, **answer._asdict()))
        return answer

    async def _ask_in_person(self, person: Person, question: QuestionAsked) -> Answer | None:
        attempt, tree = self._attempt, question.tree
        programs_ended = attempt.trees.programs_ended
        if tree and not attempt.trees.use[tree].is_unreadable and not attempt.trees.use[tree].editors:
            seen = attempt.snapshots.latest(tree)
            if await attempt.snapshots.take(tree) != seen:  # A read-only agent may have written there since.
                question = await with_diff(self._execution, question)
        while answer := await person.ask(masked(question, self._recorder.masker)):
            if not (tree and (paths := await self._changed_from_outside(tree, programs_ended))):
                return answer
            self._say_why_again(f"the files have changed ({some(paths)})")
            question = await with_diff(self._execution, question)
        return None

    async def _changed_from_outside(self, tree: str, programs_ended: int) -> list[str]:
        """Since the run last looked. While one of its nodes may be editing there, a change counts as that node's."""
        attempt, snapshots, use = self._attempt, self._attempt.snapshots, self._attempt.trees.use[tree]
        if use.editors or use.checks or use.is_unreadable:
            return []
        before = snapshots.latest(tree) or await snapshots.take(tree)
        changes = await snapshots.changes(before, await snapshots.take(tree))
        if use.editors or use.checks:
            return []
        if attempt.trees.programs_begun == programs_ended:  # None has run since the question, so a person made these.
            for change in changes:
                first, _ = use.edits_by_a_person.get(change.path, (change.before, None))
                use.edits_by_a_person[change.path] = first, change.after
        return [change.path for change in changes if change.path not in snapshots.sorter.own_files[tree]]

    def _question(self, text: str, choices: Sequence[str]) -> QuestionAsked:
        """It keeps an earlier attempt's id, and so its answer, only if it is the same question about the same work."""
        execution, history = self._execution, self._attempt.history
        subject = self._attempt.digests.of_value([text, list(choices), execution.reuse.fingerprint()])
        earlier = history.questions.open.get(execution.key)
        is_same = earlier is not None and earlier.subject == subject
        if earlier and not is_same:
            self._say_why_again("the question, or the work before it, has changed")
        return QuestionAsked(
            **execution.identity,
            id=earlier.id if earlier and is_same else secrets.token_hex(8),
            subject=subject,
            text=text,
            choices=tuple(choices),
            tree=repository_of(self._scope.cwd),
        )

    def _say_why_again(self, reason: str) -> None:
        self._attempt.warn(f"{reason}, so no earlier answer counts", self._execution.path, level="info")

    def _left_for(self, question: QuestionAsked) -> Answer | None:
        try:
            answer = self._answers.read(question.id)
        except (OSError, RecordAccessError) as error:
            raise RecordError(f"its answer cannot be read: {error}") from None
        if answer is None:
            return None
        masker = self._recorder.masker
        try:
            message = masker.unmask(answer.message)
        except MissingSecret as missing:
            hint = "resume with the secret set as it was for `sandrun answer`"
            raise RecordError(f"its answer cannot be restored, as {missing}", hint=hint) from None
        # An attempt knows secrets that `sandrun answer` cannot, such as its secret inputs.
        if (safe := masker.mask_text(message)) != answer.message:
            with self._recorder.writing():
                self._answers.replace(question.id, Answer(answer.choice, safe))
        return Answer(answer.choice, message)


_MOST_FILES = 1000


async def with_diff(execution: NodeExecution, question: QuestionAsked) -> QuestionAsked:
    """Writes the diff into the node's folder. The question that it returns names that file, and those that changed."""
    from sandrun.git.diffs import unified_diff

    attempt, recorder, tree = execution.attempt, execution.attempt.recorder, question.tree
    if tree is None or attempt.trees.use[tree].is_unreadable:
        return question
    paths: list[str] = []
    diffs: list[str] = []
    try:
        with file_errors():
            for before, after in await _spans(execution, tree):
                changes = await attempt.snapshots.changes(before, after)
                delivered = [each for each in changes if not _stays_behind(attempt, each)]
                paths += [each.path for each in delivered]
                git = attempt.snapshots.reader(tree)
                diffs.append(await unified_diff(git, before, after, delivered, recorder.masker, _MOST_FILES))
    except GitError as error:
        return replace(question, changes=f"not known, as {error}", diff=None)
    file = recorder.folder.path / str(execution.folder) / DIFF_FILE
    if paths or question.diff:
        recorder.write_masked(file, diffs)
    return replace(question, changes=some(list(dict.fromkeys(paths))), diff=str(file) if paths else None)


async def _spans(execution: NodeExecution, tree: str) -> list[tuple[Snapshot, Snapshot]]:
    """For a worktree, from where it left its target. For any other tree, from how the run found it."""
    attempt, snapshots = execution.attempt, execution.attempt.snapshots
    record, checkout = attempt.worktrees.by_folder.get(tree), attempt.worktrees.checkouts.get(tree)
    first = attempt.trees.use[tree].first_snapshot
    if not (record or checkout or first):
        return []
    now = snapshots.latest(tree) or await snapshots.take(tree)
    if record:
        settings = [node.spec.worktree for node in execution.node.lineage if node.spec.worktree]
        will_merge = bool(settings and settings[-1].merge)
        fork = await _fork_of(attempt.git, record.worktree, will_merge)
        return [(await snapshots.of_commit(tree, fork), now)]
    first = first or now
    if checkout and first.commit and first.commit != checkout.commit:
        # Worktrees have landed before any node worked here.
        landed = await snapshots.of_commit(tree, checkout.commit), await snapshots.of_commit(tree, first.commit)
        return [landed, (first, now)]
    return [(first, now)]


async def _fork_of(git: Git, worktree: Worktree, will_merge: bool) -> str:
    """What it has taken in from its target is none of its work. A merge also delivers the branch's older commits."""
    target = worktree.target and await git.tip_of(worktree.repository, worktree.target)
    if not target:
        return worktree.base
    heads = [f"refs/heads/{worktree.branch}"]
    if being_merged := await git.commit_named(worktree.folder, "MERGE_HEAD"):
        heads.append(being_merged)
    fork = (await git.run(worktree.repository, "merge-base", target, *heads, may_exit=(0, 1))).text
    if fork and (will_merge or await git.contains(worktree.repository, fork, worktree.base)):
        return fork
    return worktree.base


def _stays_behind(attempt: AttemptContext, change: FileChange) -> bool:
    """A file that a check has made, or that holds sandrun's own output, is in no commit."""
    tree = change.repository
    return attempt.trees.use[tree].is_by_product(change) or change.path in attempt.snapshots.sorter.own_files[tree]

"""`ask`: gets a node its answer, from the terminal or from the one that was left for this very question.

A question comes with a diff of all that approving would deliver, whichever node or attempt has made it. An answer
counts only for the files that the person could see, so the question is put again if they change.
"""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from sandrun.engine.concurrency import pausing, timeout_after
from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution
from sandrun.engine.scope import Scope
from sandrun.errors import GitError, RecordAccessError, RecordError
from sandrun.event_values import FileChange, Snapshot
from sandrun.events import QuestionAnswered, QuestionAsked, masked
from sandrun.git.calls import file_errors
from sandrun.git.diffs import unified_diff
from sandrun.git.layout import repository_of
from sandrun.git.merging import start_of_work
from sandrun.masking import MissingSecret
from sandrun.nodes.leaf import Waiting, limit
from sandrun.records.files import DIFF_FILE
from sandrun.records.side_files import Answer, AnswerFiles, Person
from sandrun.text import some

_MOST_FILES_IN_A_DIFF = 1000


class Asking:
    def __init__(self, execution: NodeExecution, scope: Scope) -> None:
        self._execution = execution
        self._attempt = execution.attempt
        self._scope = scope
        self._recorder = execution.attempt.recorder
        self._answers = AnswerFiles(self._recorder.folder.path)

    async def ask(self, text: str, choices: Sequence[str]) -> Answer:
        """Records the question and returns its answer. Raises Waiting if there is no answer yet."""
        question = await _with_diff(self._execution, self._question(text, choices))
        self._recorder.emit(question)
        if question.tree:
            self._attempt.trees.own.add(question.tree)  # The next attempt must see what was changed there.
        answer = self._saved_answer_to(question)
        person = self._attempt.options.person
        if answer is None and person:
            with pausing(self._scope.stopwatches), suppress(TimeoutError):
                async with person.turn(), timeout_after(limit(self._execution.node.spec.timeout)):
                    answer = await self._ask_in_person(person, question)
        if answer is None:
            raise Waiting
        self._recorder.emit(QuestionAnswered(**self._execution.identity, id=question.id, **answer._asdict()))
        return answer

    async def _ask_in_person(self, person: Person, question: QuestionAsked) -> Answer | None:
        """Asks at the terminal, and asks again if the files have changed by the time of the answer."""
        attempt = self._attempt
        tree = question.tree
        programs_ended = attempt.trees.programs_ended
        if tree and not attempt.trees.use[tree].is_unwatched and not attempt.trees.use[tree].editors:
            seen = attempt.trees.snapshots.latest(tree)
            if await attempt.trees.snapshots.take(tree) != seen:  # A read-only agent may have written there since.
                question = await _with_diff(self._execution, question)
        while True:
            answer = await person.ask(masked(question, self._recorder.masker))
            if answer is None or tree is None:
                return answer
            changed = await self._changed_from_outside(tree, programs_ended)
            if not changed:
                return answer
            self._say_why_again(f"the files have changed ({some(changed)})")
            question = await _with_diff(self._execution, question)

    async def _changed_from_outside(self, tree: str, programs_ended: int) -> list[str]:
        """Returns the files that changed since the last snapshot, or none if a node at work may have changed them.

        `programs_ended` is the value that `Trees.programs_ended` had when the question was put.
        """
        snapshots = self._attempt.trees.snapshots
        use = self._attempt.trees.use[tree]
        if use.editors or use.checks or use.is_unwatched:
            return []
        before = snapshots.latest(tree) or await snapshots.take(tree)
        changes = await snapshots.changes(before, await snapshots.take(tree))
        if use.editors or use.checks:  # One has started meanwhile.
            return []
        if self._attempt.trees.programs_begun == programs_ended:
            # No program has run since the question, so a person made these.
            for change in changes:
                first, _ = use.edits_by_a_person.get(change.path, (change.before, None))
                use.edits_by_a_person[change.path] = (first, change.after)
        return [change.path for change in changes if change.path not in snapshots.sorter.own_files[tree]]

    def _question(self, text: str, choices: Sequence[str]) -> QuestionAsked:
        """Makes the question. It keeps its earlier id, and so its answer, only if it and the work are unchanged."""
        execution = self._execution
        subject = self._attempt.digests.of_value([text, list(choices), execution.fingerprint()])
        question_id = secrets.token_hex(8)
        earlier = self._attempt.history.questions.open.get(execution.key)
        if earlier and earlier.subject == subject:
            question_id = earlier.id
        elif earlier:
            self._say_why_again("the question, or the work before it, has changed")
        return QuestionAsked(
            **execution.identity,
            id=question_id,
            subject=subject,
            text=text,
            choices=tuple(choices),
            tree=repository_of(self._scope.workplace.cwd),
        )

    def _say_why_again(self, reason: str) -> None:
        self._attempt.warn(f"{reason}, so no earlier answer counts", self._execution.path, level="info")

    def _saved_answer_to(self, question: QuestionAsked) -> Answer | None:
        """Reads what `sandrun answer` has saved, and masks that file again with this attempt's secrets."""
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
        safe = masker.mask_text(message)
        if safe != answer.message:
            with self._recorder.writing():
                self._answers.replace(question.id, Answer(answer.choice, safe))
        return Answer(answer.choice, message)


async def _with_diff(execution: NodeExecution, question: QuestionAsked) -> QuestionAsked:
    """Writes the diff into the node's folder. The question that it returns names that file, and those that changed."""
    attempt = execution.attempt
    recorder = attempt.recorder
    tree = question.tree
    if tree is None or attempt.trees.use[tree].is_unwatched:
        return question
    paths: list[str] = []
    diffs: list[str] = []
    try:
        with file_errors():
            for before, after in await _spans(execution, tree):
                changes = await attempt.trees.snapshots.changes(before, after)
                delivered = [each for each in changes if not _stays_behind(attempt, each)]
                paths += [each.path for each in delivered]
                git = attempt.trees.snapshots.reader(tree)
                diffs.append(await unified_diff(git, before, after, delivered, recorder.masker, _MOST_FILES_IN_A_DIFF))
    except GitError as error:
        return replace(question, changes=f"not known, as {error}", diff=None)
    file = recorder.folder.path / str(execution.folder) / DIFF_FILE
    if paths or question.diff:
        recorder.write_masked(file, diffs)
    return replace(question, changes=some(list(dict.fromkeys(paths))), diff=str(file) if paths else None)


async def _spans(execution: NodeExecution, tree: str) -> list[tuple[Snapshot, Snapshot]]:
    """Returns the pairs of snapshots whose differences are the work.

    A worktree counts from where it left its target, and any other tree from how the run found it.
    """
    attempt = execution.attempt
    snapshots = attempt.trees.snapshots
    record = attempt.trees.worktrees.by_folder.get(tree)
    checkout = attempt.trees.worktrees.checkouts.get(tree)
    first = attempt.trees.use[tree].first_snapshot
    if not (record or checkout or first):
        return []
    now = snapshots.latest(tree) or await snapshots.take(tree)
    if record:
        settings = [node.spec.worktree for node in execution.node.lineage if node.spec.worktree]
        will_merge = bool(settings and settings[-1].merge)
        fork = await start_of_work(attempt.trees.git, record.worktree, whole_branch=will_merge)
        return [(await snapshots.of_commit(tree, fork), now)]
    first = first or now
    if checkout and first.commit and first.commit != checkout.commit:
        # Worktrees have landed before any node worked here.
        landed = await snapshots.of_commit(tree, checkout.commit), await snapshots.of_commit(tree, first.commit)
        return [landed, (first, now)]
    return [(first, now)]


def _stays_behind(attempt: AttemptContext, change: FileChange) -> bool:
    """Tells whether no commit will have the file, as a check has made it or it holds sandrun's own output."""
    tree = change.repository
    is_own_output = change.path in attempt.trees.snapshots.sorter.own_files[tree]
    return attempt.trees.use[tree].is_by_product(change) or is_own_output

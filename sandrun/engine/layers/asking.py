"""Gets an `ask` node its answer: the one that was left for this very question, or one from the terminal."""

import asyncio
import math
import secrets
from collections.abc import Sequence
from contextlib import suppress

from sandrun.engine.execution import NodeExecution
from sandrun.engine.layers.question_diff import with_diff
from sandrun.engine.scope import Scope
from sandrun.engine.slot import Slot
from sandrun.errors import RecordAccessError, RecordError
from sandrun.events import QuestionAnswered, QuestionAsked, masked
from sandrun.git.layout import repository_of
from sandrun.masking import MissingSecret
from sandrun.nodes.contexts import limit
from sandrun.nodes.leaf import Waiting
from sandrun.records.answers import Answer, AnswerFiles, Person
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
            self._attempt.own_trees.add(question.tree)  # So that the next attempt sees what was changed there.
        answer = self._left_for(question)
        if answer is None and (person := self._attempt.options.person):
            with Slot(self._attempt, self._scope, starts_program=False).idling(), suppress(TimeoutError):
                seconds = limit(self._execution.node.spec.timeout)
                async with person.turn(), asyncio.timeout(None if math.isinf(seconds) else seconds):
                    answer = await self._ask_in_person(person, question)
        if answer is None:
            raise Waiting
        self._recorder.emit(QuestionAnswered(**self._execution.identity, id=question.id, **answer._asdict()))
        return answer

    async def _ask_in_person(self, person: Person, question: QuestionAsked) -> Answer | None:
        attempt, tree = self._attempt, question.tree
        programs_ended = attempt.programs_ended
        if tree and not attempt.tree_use[tree].is_unreadable and not attempt.tree_use[tree].editors:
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
        attempt, snapshots, use = self._attempt, self._attempt.snapshots, self._attempt.tree_use[tree]
        if use.editors or use.checks or use.is_unreadable:
            return []
        before = snapshots.latest(tree) or await snapshots.take(tree)
        changes = await snapshots.changes(before, await snapshots.take(tree))
        if use.editors or use.checks:
            return []
        if attempt.programs_begun == programs_ended:  # None has run since the question, so a person made these.
            for change in changes:
                first, _ = use.edits_by_a_person.get(change.path, (change.before, None))
                use.edits_by_a_person[change.path] = first, change.after
        return [change.path for change in changes if change.path not in snapshots.sorter.own_files[tree]]

    def _question(self, text: str, choices: Sequence[str]) -> QuestionAsked:
        """It keeps an earlier attempt's id, and so its answer, only if it is the same question about the same work."""
        execution, history = self._execution, self._attempt.history
        subject = self._attempt.premises.of_value([text, list(choices), execution.reuse.fingerprint()])
        earlier = history.open_questions.get(execution.key)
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

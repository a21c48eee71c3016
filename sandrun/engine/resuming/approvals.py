"""What a resume does about questions: an answer holds only for the files that the person could see."""

from collections.abc import Iterator

from sandrun.engine.context import AttemptContext
from sandrun.engine.resuming.outside_changes import OutsideChanges
from sandrun.events import QuestionAsked
from sandrun.execution_id import ExecutionId, Item


async def void_answers(attempt: AttemptContext, outside_changes: OutsideChanges) -> dict[str, str]:
    """By key, the questions that are to be put again, each with the reason."""
    history, void = attempt.history, {}
    for question in _standing_questions(attempt):
        changes = [await outside_changes.of(tree) for tree in _trees_of(attempt, question)]
        if any(change.has_new_files or change.has_new_commit for change in changes):
            void[question.key] = "the files have changed, so no earlier answer counts"
        elif question.key in history.open_questions and question.tree and history.last_status is None:
            void[question.key] = "the files may have changed, so no earlier answer counts"
    return void


def _standing_questions(attempt: AttemptContext) -> Iterator[QuestionAsked]:
    """Those that wait, and those whose answer would be reused. One that a later round has overtaken is spent."""
    history = attempt.history
    for key, question in history.questions.items():
        record = history.last_settled.get(key)
        is_answered = record is not None and record.event.status == "succeeded"
        if key in history.open_questions or (is_answered and not history.is_overtaken(key)):
            yield question


def _trees_of(attempt: AttemptContext, question: QuestionAsked) -> Iterator[str]:
    """In a worktree, that one and those made from it. Elsewhere, all of the run's but for other items' worktrees."""
    worktrees, asker = attempt.worktrees.by_folder, ExecutionId.parse(question.key)
    own = worktrees.get(question.tree or "")
    if own and own.is_merged:
        return  # What it allowed is done.
    for tree in sorted(attempt.own_trees):
        other = worktrees.get(tree)
        if other is None:
            if own is None:
                yield tree
        elif other is own or own is None or other.worktree.target == own.worktree.branch:
            step, _ = asker.parting(ExecutionId.parse(other.opened.key or "")) or (None, None)
            if not isinstance(step, Item):
                yield tree


def shown_nodes(attempt: AttemptContext) -> set[str]:
    """The questions that the run has waited for, and the nodes that led up to them.

    Running one again would change what is being answered, or lose an answer while the run waits for another.
    """
    history, nodes = attempt.history, attempt.loaded.graph.nodes
    if history.last_status != "waiting":  # Any other ending has run `finally`, which may have undone their work.
        return set()
    asked = {history.questions[key].node for key in history.last_asked} & nodes.keys()
    shown = set(asked)
    for asker in (nodes[name] for name in asked):
        shown.update(name for name, node in nodes.items() if asker.follows(node))
        if loop := next((each for each in asker.lineage if each.spec.repeat), None):
            shown.update(node.id for node in loop.walk())  # All of its earlier rounds come before the question.
    return shown

"""A rehearsal walks the workflow without starting anything, to learn which executions can be reused.

Only a walk can tell, as a prompt or a list is a template over earlier results. Each chain of nodes ends at the first
that cannot be reused. What runs again only to see new files, as a check does, is assumed to end as it did before.
"""

from sandrun.engine.context import AttemptContext
from sandrun.engine.leaf import WouldRun
from sandrun.engine.run_node import run_workflow
from sandrun.errors import NotIdempotentError
from sandrun.events import BranchStarted, Event, LoopSized, NodeFinished, NodeStarted


class Rehearsal:
    def __init__(self, attempt: AttemptContext) -> None:
        self._attempt = attempt
        self._has_run = False
        self._entered: set[str] = set()
        self._skipped: set[str] = set()
        self._listed: set[str] = set()
        """The lists of these fan-outs are known."""
        self._fan_outs: set[str] = set()
        self.reused: set[str] = set()
        self.new_inputs: dict[str, str] = {}
        """For each execution that would run again, this says what has changed."""
        self.kept_failures: set[str] = set()
        """These failures are not tried again, as their error branch waits for an answer."""
        self.second_reactions: set[str] = set()
        """These executions in `finally` or a `then: stop` branch would act twice on the same ending."""

    async def run(self) -> None:
        self._attempt.recorder.listeners.append(self._apply)
        await run_workflow(self._attempt)
        self._has_run = True

    def reaches(self, key: str) -> bool:
        return not self._has_run or key in self._entered

    def leaves_out(self, key: str) -> bool:
        """Tells whether the execution is now skipped, or its item is no longer in the list."""
        for each in (key, *self._attempt.history.executions.around(key)):
            if each in self._entered:
                return each in self._skipped or (each != key and each in self._listed)
        return False

    def _apply(self, event: Event) -> None:
        match event:
            case NodeStarted():
                self._entered.add(event.key)
                if event.kind == "for_each":
                    self._fan_outs.add(event.key)
            case LoopSized() if event.key in self._fan_outs:
                self._listed.add(event.key)
            case BranchStarted(then="recover") if event.error.type != WouldRun.__name__:
                self.kept_failures.add(event.key)
            case NodeFinished():
                self._finish(event)

    def _finish(self, event: NodeFinished) -> None:
        self._entered.add(event.key)
        if event.status == "skipped":
            self._skipped.add(event.key)
        elif event.reused:
            self.reused.add(event.key)
        elif event.error and event.error.node == event.path and event.key not in self.kept_failures:
            if event.error.type == NotIdempotentError.__name__:
                self.second_reactions.add(event.key)
            has_reason = event.error.type == WouldRun.__name__ and event.error.message
            self.new_inputs[event.key] = event.error.message if has_reason else "what it is given has changed"

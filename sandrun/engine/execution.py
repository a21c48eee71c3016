"""One recorded execution (a node, an item or a round): reused if it can be, else carried out, then written down."""

import asyncio
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from sandrun.engine.context import AttemptContext
from sandrun.engine.planning.secret_flows import secret_flows
from sandrun.engine.results import NO_OUTPUT, Result
from sandrun.engine.resuming.reuse import Reuse
from sandrun.engine.scope import Parent, Scope
from sandrun.errors import Failure, InternalError, TemplateError
from sandrun.events import NodeFinished, NodeStarted, Role, Stored
from sandrun.execution_id import ExecutionId
from sandrun.nodes.leaf import Waiting
from sandrun.workflow.graph import GraphNode


class NodeExecution:
    def __init__(self, attempt: AttemptContext, node: GraphNode, scope: Scope, role: Role, kind: str) -> None:
        self.attempt, self.node, self.scope, self.role, self.kind = attempt, node, scope, role, kind
        self.id = ExecutionId(node.id, scope.steps)
        self.path, self.key = self.id.path, self.id.key
        self.reuse = Reuse(attempt, node, scope, self.id, kind)
        self.identity: dict[str, Any] = {"node": node.id, "path": self.path, "key": self.key}
        self.identity["labels"] = self.id.labels
        self._position = {**self.identity, "kind": kind, "parent": scope.parent.key}
        self.result = Result()
        self.as_parent = Parent(self.key)
        self.folder: str | None = None
        self.condition = node.spec.when if role == "node" else None
        self.has_acted = self._is_restored = self._has_noted_work = False
        self._started: float | None = None
        self._ended: float | None = None

    def inner(self, scope: Scope) -> Scope:
        """`scope`, for what runs inside this."""
        return replace(scope, parent=self.as_parent, section="nodes")

    def note_check(self) -> None:
        """Makes the result of its check, passed or not, a part of its own."""
        self.result.check = next(reversed(self.as_parent.results("check")), None)
        if self.kind == "check" and self.result.check:
            self.result.facts = replace(self.result.check.facts)

    @property
    def blocks_resume(self) -> bool:
        """Were it to fail the run, a resume would be refused, as it would repeat an act."""
        inner = self.as_parent.results("nodes")
        return (self.has_acted and not self.node.spec.idempotent) or any(each.blocks_resume for each in inner)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around its work. Records how that ends; a failure or a wait goes into `result`, and is not raised."""
        self.scope.results[self.node.id] = self.result
        self.scope.parent.children.append((self.scope.section, self.result))
        labels = self.attempt.recorder.labels
        labels[self.path] = self.id.labels
        try:
            yield
        except asyncio.CancelledError:
            if self.result.status == "pending" and self._started is not None:
                self.result.status = "cancelled"
            self._finish()
            raise
        except Waiting:
            self.result.status, self.result.failure = "waiting", None
        except Exception as error:
            self.scope.failure_scope.abort(self.fail(error))
        finally:
            if self.role != "work":  # Its node has the same path, and has yet to commit.
                labels.pop(self.path, None)
        self._finish()

    def restore(self) -> bool:
        """Takes its result from an earlier attempt, if that still holds."""
        if self.key in self.attempt.history.last_settled:
            self._learn_own_variables()
            self._is_restored = self.reuse.restore(self.role, self.result)
        return self._is_restored

    def restore_work(self) -> bool:
        """For a leaf whose check or landing has yet to pass: takes its own work from an earlier attempt."""
        if self.key not in self.attempt.history.provisional:
            return False
        self._learn_own_variables()
        if ending := self.reuse.restore_work(self.result):
            self.start()
            self.folder, self.has_acted = ending.folder, self.key in self.attempt.history.acts
        return ending is not None

    def note_work_done(self) -> None:
        """Records a leaf's own work before its check or landing, so that those cannot cost it a second time."""
        if not self.result.reused:
            self.result.version = self.reuse.version(self.result, [])
        self._has_noted_work = True
        self._emit_ending("work", is_provisional=True)

    @contextmanager
    def pending(self) -> Iterator[None]:
        """Around what must still go well after its own work has succeeded."""
        try:
            yield
        except asyncio.CancelledError:
            self.result.status = "cancelled"
            raise

    def restore_failure(self) -> Failure | None:
        """The failure of an earlier attempt, if its error branch was left waiting and it still holds."""
        if self.key in self.attempt.history.recoveries:
            self._learn_own_variables()
            if ending := self.reuse.restore_failure(self.result):
                self.folder, self.has_acted = ending.folder, self.key in self.attempt.history.acts
                self.attempt.warn("it is not run again, as its error branch was waiting", self.path, level="info")
                return self.result.failure
        return None

    def _learn_own_variables(self) -> None:
        """Its record may be masked with a secret that only its own `env` makes known."""
        with suppress(TemplateError):
            self.attempt.own_variables(self.node, self.scope)

    def learn_secrets(self, field: str, value: Any) -> None:
        """Mask from here on those parts of its `field` that will reach a secret variable."""
        for start, flow in secret_flows(self.scope.file.loaded).of(self.node.id):
            if start == field:
                self.attempt.recorder.masker.add_found(flow.secrets_in(f"{self.key}.{field}", value))

    def start(self, folder: str | None = None, agent: str | None = None) -> None:
        self._started, self.folder = self._started or time.monotonic(), folder
        reason = self.reuse.rerun_reason if folder else None  # Those inside a group each give their own.
        if self.scope.is_checking_again:
            reason = "the files have changed"
        self.attempt.recorder.emit(NodeStarted(**self._position, folder=folder, agent=agent, rerun_reason=reason))

    def succeed(self, output: Any) -> None:
        if output is not NO_OUTPUT and not isinstance(output, Stored):
            self.learn_secrets("output", output)
        self.result.output = output if output is NO_OUTPUT else self.attempt.recorder.keep(output, self.path)
        self.result.status = "succeeded"

    def fail(self, error: Exception) -> Failure:
        failure = as_failure(error)
        has_logs = self.folder and self.result.facts.stdout and not failure.info.node
        log = str(self.attempt.recorder.folder.path / str(self.folder)) if has_logs else None
        failure.note(worktree=self.scope.worktree and self.scope.worktree.folder)
        failure.note(node=self.path, source=self.scope.file.loaded.source_of(self.node), log=log)
        self.result.status, self.result.failure = "failed", failure
        self.result.handled, self.result.output = None, NO_OUTPUT
        self._ended = self._ended or time.monotonic()
        return failure

    def _finish(self) -> None:
        result = self.result
        if result.status == "pending" or self._is_restored:
            return
        inner = self.as_parent.results("nodes", "finally", "branch")
        if inner:
            result.reused = any(each.reused for each in inner)
            result.reused &= all(each.reused or each.status == "skipped" for each in inner)
        elif self.kind == "check":
            result.reused = bool(result.check and result.check.reused)
        result.reused &= result.status == "succeeded"
        if not (self._has_noted_work and result.status == "succeeded"):
            result.version = self.reuse.version(result, self.as_parent.results("nodes", "branch"))
        result.blocks_resume = result.status != "succeeded" and not result.handled and self.blocks_resume
        self._emit_ending(self.role)

    def _emit_ending(self, role: Role, is_provisional: bool = False) -> None:
        result = self.result
        has_output, is_stored = result.output is not NO_OUTPUT, isinstance(result.output, Stored)
        ended = self._ended or time.monotonic()
        self.attempt.recorder.emit(
            NodeFinished(
                **self._position,
                **vars(result.facts),
                role=role,
                section=self.scope.section,
                status=result.status,
                handled=result.handled,
                reused=result.reused,
                seconds=round(ended - (self._started or ended), 3),
                condition=self.condition,
                has_output=has_output,
                output=result.output if has_output and not is_stored else None,
                output_file=result.output if is_stored else None,
                error=result.error,
                folder=self.folder,
                index=result.index,
                item=result.item,
                changes=result.changes,
                tree=result.tree,
                move=result.move,
                snapshot=result.snapshot,
                is_provisional=is_provisional,
                expected_files=result.expected_files,
                saw=self.reuse.saw(result),
                stamp=result.version,
            )
        )


def as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    return InternalError("sandrun itself failed; please report this", detail="".join(traceback.format_exception(error)))

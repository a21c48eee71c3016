"""One recorded execution: a node, an item, a round, or the work in a worktree.

It is restored from an earlier attempt if it can be, and else carried out. However it ends, that is recorded.
"""

import asyncio
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from sandrun.engine.context import AttemptContext
from sandrun.engine.results import NO_OUTPUT, Result
from sandrun.engine.scope import Parent, Scope
from sandrun.engine.secrets import secret_flows
from sandrun.errors import Failure, InternalError, TemplateError
from sandrun.events import NodeFinished, NodeStarted, Role, Stored
from sandrun.execution_id import ExecutionId
from sandrun.nodes.leaf import Waiting
from sandrun.resume.reuse import Reuse
from sandrun.workflow.graph import GraphNode


class NodeExecution:
    def __init__(self, attempt: AttemptContext, node: GraphNode, scope: Scope, role: Role, kind: str) -> None:
        self.attempt = attempt
        self.node = node
        self.scope = scope
        self.role = role
        self.kind = kind

        self.id = ExecutionId(node.id, scope.steps)
        self.path = self.id.path
        self.key = self.id.key
        self.identity: dict[str, Any] = {"node": node.id, "path": self.path, "key": self.key, "labels": self.id.labels}
        """The fields that each of its events starts with."""

        self.reuse = Reuse(attempt, node, scope, self.id, kind)
        self.result = Result()
        self.as_parent = Parent(self.key)
        self.folder: str | None = None
        """The folder of its logs, within the run's record. Only a leaf has one."""
        self.has_acted = False
        self._is_restored = False
        self._has_recorded_work = False
        self._started: float | None = None
        self._ended: float | None = None

    def inner(self, scope: Scope) -> Scope:
        """Returns `scope` for the executions inside this one."""
        return replace(scope, parent=self.as_parent, section="nodes")

    @property
    def blocks_resume(self) -> bool:
        """Tells whether, were this to fail the run, a resume would be refused because it would repeat an act."""
        if self.has_acted and not self.node.spec.idempotent:
            return True
        return any(result.blocks_resume for result in self.as_parent.results("nodes"))

    # Taking a result over

    def restore(self) -> bool:
        """Takes its result from an earlier attempt, if that still holds."""
        if self.key in self.attempt.history.last_resolved:
            self._learn_own_variables()
            self._is_restored = self.reuse.restore(self.role, self.result)
        return self._is_restored

    def restore_work(self) -> bool:
        """Takes a leaf's own work from an earlier attempt in which its check or landing did not pass."""
        if self.key not in self.attempt.history.provisional:
            return False
        self._learn_own_variables()
        ending = self.reuse.restore_work(self.result)
        if ending is None:
            return False
        self.start()
        self._continue_from(ending)
        return True

    def restore_failure(self) -> Failure | None:
        """Takes the failure of an earlier attempt, if its error branch was left waiting and it still holds."""
        if self.key not in self.attempt.history.recoveries:
            return None
        self._learn_own_variables()
        ending = self.reuse.restore_failure(self.result)
        if ending is None:
            return None
        self._continue_from(ending)
        self.attempt.warn("it is not run again, as its error branch was waiting", self.path, level="info")
        return self.result.failure

    def restore_inherited_call(self, scope: Scope) -> bool:
        """In a worktree that was taken over from another run, puts that run's last call in the place of the first."""
        if not (scope.loops.turn and scope.worktree and self.node.spec.worktree):
            return False
        use = self.attempt.trees.use[scope.worktree.folder]
        call = use.inherited_call
        if call is None:
            return False
        use.inherited_call = None
        self.start()
        self.succeed(call.output)
        self.result.facts.agent = call.agent
        self.result.facts.completed = call.completed
        self.result.tree = scope.worktree.folder
        self.result.changes = use.inherited_changes
        use.inherited_changes = ()
        self.attempt.warn("the work that is there is tried before another call is made", self.path, level="info")
        return True

    def _continue_from(self, ending: NodeFinished) -> None:
        self.folder = ending.folder
        self.has_acted = self.key in self.attempt.history.acts

    def _learn_own_variables(self) -> None:
        """The record may be masked with a secret that only the node's own `env` makes known."""
        with suppress(TemplateError):
            self.attempt.own_variables(self.node, self.scope)

    # Carrying it out

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Surrounds its work and records how that ends. A failure or a wait goes into `result`, and is not raised."""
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
            self.result.status = "waiting"
            self.result.failure = None
        except Exception as error:
            self.scope.failure_scope.abort(self.fail(error))
        finally:
            if self.role != "work":  # A worktree's work shares its path with its node, which has yet to commit.
                labels.pop(self.path, None)
        self._finish()

    def start(self, folder: str | None = None, agent: str | None = None) -> None:
        """Says that it has started. A leaf does so once for each agent of its list, with a new log folder."""
        self._started = self._started or time.monotonic()
        self.folder = folder
        reason = self.reuse.rerun_reason if folder else None  # The leaves inside a group each give their own.
        self.attempt.recorder.emit(NodeStarted(**self._position(), folder=folder, agent=agent, rerun_reason=reason))

    def learn_secrets(self, field: str, value: Any) -> None:
        """Masks from here on those parts of its `field`, such as `output`, that will reach a secret variable."""
        for flows_field, flow in secret_flows(self.scope.file.loaded).of(self.node.id):
            if flows_field == field:
                self.attempt.recorder.masker.add_found(flow.secrets_in(f"{self.key}.{field}", value))

    def succeed(self, output: Any) -> None:
        if output is not NO_OUTPUT:
            if not isinstance(output, Stored):
                self.learn_secrets("output", output)
            output = self.attempt.recorder.keep(output, self.path)
        self.result.output = output
        self.result.status = "succeeded"

    def fail(self, error: Exception) -> Failure:
        """Marks it as failed. The failure learns where it happened, unless it comes from an execution further in."""
        failure = as_failure(error)
        log = None
        if self.folder and self.result.facts.stdout and not failure.info.node:
            log = str(self.attempt.recorder.folder.path / self.folder)
        source = self.scope.file.loaded.source_of(self.node)
        failure.note(worktree=self.scope.worktree_folder, node=self.path, source=source, log=log)
        self.result.status = "failed"
        self.result.failure = failure
        self.result.handled = None
        self.result.output = NO_OUTPUT
        self._ended = self._ended or time.monotonic()
        return failure

    def record_work(self) -> None:
        """Records a leaf's own work before its check or landing, so that those cannot cost it a second time."""
        if not self.result.reused:
            self.result.stamp = self.reuse.stamp(self.result, [])
        self._has_recorded_work = True
        self._emit_ending("work", is_provisional=True)

    @contextmanager
    def pending(self) -> Iterator[None]:
        """Surrounds what must still go well after its own work has succeeded. A cancellation undoes the success."""
        try:
            yield
        except asyncio.CancelledError:
            self.result.status = "cancelled"
            raise

    def adopt_check_result(self) -> None:
        """Makes the result of its check, passed or not, a part of its own."""
        checks = self.as_parent.results("check")
        self.result.check = checks[-1] if checks else None
        if self.kind == "check" and self.result.check:
            self.result.facts = replace(self.result.check.facts)

    # Recording its end

    def _finish(self) -> None:
        result = self.result
        if result.status == "pending" or self._is_restored:
            return
        has_succeeded = result.status == "succeeded"
        result.reused = has_succeeded and self._has_only_reused()
        if not (has_succeeded and self._has_recorded_work):
            result.stamp = self.reuse.stamp(result, self.as_parent.results("nodes", "branch"))
        result.blocks_resume = not has_succeeded and not result.handled and self.blocks_resume
        self._emit_ending(self.role)

    def _has_only_reused(self) -> bool:
        inner = self.as_parent.results("nodes", "finally", "branch")
        if inner:
            has_run_one = any(not result.reused and result.status != "skipped" for result in inner)
            return any(result.reused for result in inner) and not has_run_one
        if self.kind == "check":
            return self.result.check is not None and self.result.check.reused
        return self.result.reused

    def _position(self) -> dict[str, Any]:
        return {**self.identity, "kind": self.kind, "parent": self.scope.parent.key}

    def _emit_ending(self, role: Role, is_provisional: bool = False) -> None:
        result = self.result
        output = None
        output_file = None
        if isinstance(result.output, Stored):
            output_file = result.output
        elif result.output is not NO_OUTPUT:
            output = result.output
        ended = self._ended or time.monotonic()
        self.attempt.recorder.emit(
            NodeFinished(
                **self._position(),
                **vars(result.facts),
                role=role,
                section=self.scope.section,
                status=result.status,
                handled=result.handled,
                reused=result.reused,
                seconds=round(ended - (self._started or ended), 3),
                condition=self.node.spec.when if self.role == "node" else None,
                has_output=result.output is not NO_OUTPUT,
                output=output,
                output_file=output_file,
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
                saw=self.reuse.dependencies(result),
                stamp=result.stamp,
            )
        )


def as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    return InternalError("sandrun itself failed; please report this", detail="".join(traceback.format_exception(error)))

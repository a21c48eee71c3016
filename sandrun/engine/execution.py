"""One recorded execution: a node, an item, a round, or the work in a worktree.

It is restored from an earlier attempt if it can be, and else carried out. However it ends, that is recorded, with the
digests of what it depends on. One of those, `needs`, is made from the stamps of the nodes before it. A node that runs
again thus makes later nodes run again by getting a new stamp, and spares them by keeping its old one.
"""

import asyncio
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from sandrun.engine.context import AttemptContext
from sandrun.engine.results import NO_OUTPUT, Result
from sandrun.engine.scope import Parent, Scope
from sandrun.engine.secrets import secret_flows
from sandrun.engine.trees import RequiredCheck
from sandrun.errors import Failure, InternalError
from sandrun.event_values import FileChange, Stored
from sandrun.events import NodeActed, NodeFinished, NodeStarted, Role
from sandrun.nodes.leaf import Waiting
from sandrun.text import digest
from sandrun.workflow.graph import GraphNode

CONTAINER_KINDS = ("for_each", "repeat", "group", "uses", "worktree", "check")
"""An execution of one of these kinds does no work of its own, and only holds others."""


class NodeExecution:
    """One run of a node, an item or a round. Its work is done inside `recording`, and fills its `result`."""

    def __init__(self, attempt: AttemptContext, node: GraphNode, scope: Scope, role: Role, kind: str) -> None:
        self.attempt = attempt
        self.node = node
        self.scope = scope
        self.role = role
        self.kind = kind

        self.id = scope.id_of(node)
        self.path = self.id.path
        self.key = self.id.key
        self.identity: dict[str, Any] = {"node": node.id, "path": self.path, "key": self.key, "labels": self.id.labels}
        """The fields that each of its events starts with."""

        self.result = Result()
        self.as_parent = Parent(self.key)
        self.folder: str | None = None
        """The folder of its logs, within the run's record. Only a leaf has one."""
        self.has_acted = False
        """Its work may have had an effect by now, as when a command has started or an agent has called a tool."""
        self.is_restored = False
        self.rerun_reason = attempt.history.records.rerun_reasons.get(self.key)
        self._dependencies: dict[bool, dict[str, str]] = {}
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

    @property
    def earlier_changes(self) -> Sequence[FileChange]:
        """Returns the changes to files that it made in earlier attempts."""
        return self.attempt.history.effects.changes.get(self.key, ())

    # Restoring it

    def restore(self) -> bool:
        """Takes the result from an earlier attempt or, inside a backlog's item, from an earlier run."""
        if self.attempt.reuse.restore(self):
            return True
        turn = self.scope.loops.backlog_turn
        return turn is not None and turn.restore_step(self)

    async def restore_work(self, scope: Scope) -> bool:
        """Like `restore`, but takes only a leaf's own work, whose check or landing has yet to pass."""
        turn = scope.loops.backlog_turn
        if turn:
            await turn.kept_work.recall_edits(self, scope)
        if self.attempt.reuse.restore_work(self):
            return True
        return turn is not None and turn.kept_work.restore(self, scope)

    # Carrying it out

    def start_over(self) -> None:
        """Forgets what it has done so far."""
        self.result.become(Result())
        self.as_parent.children.clear()
        self._has_recorded_work = False
        self._ended = None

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
        reason = self.rerun_reason if folder else None  # The leaves inside a group each give their own.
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
        failure.fill_in(worktree=self.scope.workplace.worktree_folder, node=self.path, source=source, log=log)
        self.result.status = "failed"
        self.result.failure = failure
        self.result.handled = None
        self.result.output = NO_OUTPUT
        self._ended = self._ended or time.monotonic()
        return failure

    def record_work(self) -> None:
        """Records a leaf's own work before its check or landing, so that it is not done again if those fail."""
        if not self.result.reused:
            self.result.stamp = self._stamp([])
        self._has_recorded_work = True
        self._emit_ending("work", is_provisional=True)

    @contextmanager
    def undone_if_cancelled(self) -> Iterator[None]:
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

    # What the next attempt compares

    def dependencies(self, in_full: bool) -> dict[str, str]:
        """Returns a digest of each thing that it depends on. `in_full` adds the keys that only steer a node."""
        if in_full not in self._dependencies:
            self._dependencies[in_full] = self.attempt.digests.of_dependencies(self.node, self.scope, in_full)
        return self._dependencies[in_full]

    def fingerprint(self) -> str:
        """Returns one digest of all that shapes its work."""
        return digest(sorted(self.dependencies(in_full=False).items()))

    def depends_on_whole_node(self, status: str, handled: str | None) -> bool:
        """Tells whether an ending with this `status` and `handled` also depends on steering keys, such as timeouts."""
        if self.kind == "worktree":
            return True  # Those keys include `worktree`, which says where its work is delivered.
        # A longer timeout may change how a failure ends. A round that only failed its check has done its work.
        return status != "succeeded" and handled != "repeat"

    def images(self) -> dict[str, str]:
        """Returns the container images that it depends on."""
        if self.attempt.confinement is None:
            return {}
        return self.attempt.confinement.images_of(self.node)

    def _recorded_dependencies(self) -> dict[str, str]:
        in_full = self.depends_on_whole_node(self.result.status, self.result.handled)
        return self.dependencies(in_full) | self.attempt.digests.of_secrets_in(self.result.output) | self.images()

    def _stamp(self, inner: list[Result]) -> str:
        """Returns its result's stamp. `inner` are the results inside it, without those of `finally`."""
        attempt = self.attempt
        result = self.result
        inner_stamps = sorted(each.stamp for each in inner)
        kept = attempt.reuse.kept_stamp(self, inner_stamps)
        if kept is not None:
            return kept
        ran_itself = self.kind not in CONTAINER_KINDS and result.status != "skipped"
        has_own_failure = result.failure and self.kind != "for_each"
        if self.scope.mode.always_run:
            inner_stamps = []  # Only what it gave counts, or each resume would repeat all that follows it.
        elif ran_itself or has_own_failure:
            return digest(attempt.number, self.key)
        seen = attempt.digests.of_value(readable_output(result.output, result.facts.stdout))
        return digest(self.scope.upstream_stamp, result.status, inner_stamps, seen)

    # Recording its end

    def _finish(self) -> None:
        result = self.result
        if result.status == "pending" or self.is_restored:
            return
        has_succeeded = result.status == "succeeded"
        result.reused = has_succeeded and self._has_only_reused()
        if not (has_succeeded and self._has_recorded_work):
            result.stamp = self._stamp(self.as_parent.results("nodes", "branch"))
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
                saw=self._recorded_dependencies(),
                stamp=result.stamp,
            )
        )


class Reuse:
    """What an attempt takes over from earlier ones.

    A first attempt has this class, which finds nothing. A later one has its subclass from `resume/reuse.py`.
    """

    def restore(self, execution: NodeExecution) -> bool:
        """Gives the execution its recorded result, if that still holds."""
        return False

    def restore_work(self, execution: NodeExecution) -> bool:
        """Gives a leaf its own work from an attempt in which its check or landing did not pass."""
        return False

    def restore_failure(self, execution: NodeExecution) -> Failure | None:
        """Gives the execution its recorded failure, if its error branch was left waiting and it still holds."""
        return None

    def repeat_failure(self, execution: NodeExecution) -> Failure | None:
        """Emits the recorded failure of an item that is not tried again, and returns it."""
        return None

    def kept_stamp(self, execution: NodeExecution, inner_stamps: list[str]) -> str | None:
        """Returns the old stamp of an execution that ran again, if the nodes after it need not do so too."""
        return None

    def is_same_act(self, execution: NodeExecution, act: NodeActed) -> bool:
        """Tells whether the execution would do just what it did in that earlier act."""
        return False

    def recovery_stamp(self, execution: NodeExecution, message: str) -> str:
        """Returns what a `then: recover` branch depends on. Its finished steps hold while the failure is the same."""
        return digest(execution.fingerprint(), execution.attempt.digests.of_value(message))

    def item_name(self, fan_out: NodeExecution, item: Any) -> str:
        """Returns the name under which the item is recorded."""
        return fan_out.attempt.digests.of_value(item)


class Checks:
    """What the engine asks of an attempt's checks. A check that fails raises CheckError.

    A rehearsal and a workflow with no check have this class, which runs nothing. Others have its subclass from
    `checks.py`.
    """

    async def run(self, check: GraphNode, scope: Scope) -> None:
        """Runs a check after the work whose scope is given, unless its earlier pass still holds."""

    async def recheck(self, checks: list[RequiredCheck], scope: Scope) -> None:
        """Runs those of `checks` that have not passed on the present files, for the work in `scope`."""

    async def recheck_before(self, execution: NodeExecution, scope: Scope) -> None:
        """Runs the checks that have not seen the present files, if this leaf must wait for them."""

    def use_command_as_check(self, command: GraphNode, scope: Scope, ending: Result | NodeFinished) -> None:
        """In a merging worktree with no `check`, makes a command required as one, if it passed and changed no file."""


def kind_of_work(node: GraphNode) -> str:
    """Returns the kind of the node's execution inside any `for_each` and `worktree`."""
    if node.spec.repeat:
        return "repeat"
    return node.spec.kind


def readable_output(output: Any, stdout: Stored | None) -> Any:
    """Returns the output, or else `stdout`: the followers of a failed command may read what it printed."""
    return stdout if output is NO_OUTPUT else output


def as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    return InternalError("sandrun itself failed; please report this", detail="".join(traceback.format_exception(error)))

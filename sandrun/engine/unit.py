"""One recorded execution (a node, an item or a round): reused if it can be, else carried out, then written down."""

import asyncio
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sandrun.engine.planning.secret_flows import secret_flows
from sandrun.engine.results import NO_OUTPUT, Result
from sandrun.engine.resuming import reuse
from sandrun.engine.run import Run
from sandrun.engine.scope import Parent, Scope
from sandrun.errors import Failure, InternalError, TemplateError
from sandrun.events import NodeFinished, NodeStarted, Role, Stored
from sandrun.text import digest
from sandrun.workflow.outline import Place

LOOP_KINDS = ("for_each", "repeat")


class Unit:
    def __init__(self, run: Run, place: Place, scope: Scope, role: Role, kind: str) -> None:
        self.run, self.place, self.scope, self.role, self.kind = run, place, scope, role, kind
        self.path, self.key = place.id + scope.path_suffix, place.id + scope.key_suffix
        self.identity: dict[str, Any] = {"node": place.id, "path": self.path, "key": self.key}
        self.result = Result()
        self.as_parent = Parent(self.key)
        self.folder: str | None = None
        self.condition = place.node.when if role == "node" else None
        self.has_acted = False
        self._started: float | None = None
        self._ended: float | None = None

    def inner(self, scope: Scope) -> Scope:
        """`scope`, for what runs inside this."""
        return replace(scope, parent=self.as_parent, section="nodes")

    def fingerprint(self, whole: bool) -> str:
        return reuse.fingerprint(self.run, self.place, self.scope, whole)

    async def live(self, work: Callable[["Unit"], Awaitable[None]], *, reusable: bool = True) -> Result:
        """A failure is returned in the result, not raised."""
        self.scope.results[self.place.id] = self.result
        self.scope.parent.children.append((self.scope.section, self.result))
        if reusable and self.key in self.run.history.records and self._restore():
            return self.result
        try:
            await work(self)
        except asyncio.CancelledError:
            if self.result.status == "pending" and self._started is not None:
                self.result.status = "cancelled"
            self._finish()
            raise
        except Exception as error:
            self.scope.lane.abort(self.fail(error))
        self._finish()
        return self.result

    def _restore(self) -> bool:
        # Its record may be masked with a secret that only its own `env` makes known.
        with suppress(TemplateError):
            self.own_variables(self.scope)
        return reuse.restore(self.run, self.place, self.scope, self.role, self.kind, self.result)

    def own_variables(self, scope: Scope) -> dict[str, str]:
        """The node's `env`, rendered. The secrets in it are masked from here on."""
        variables = self.run.renderer(self.place, scope).variables(self.place.node.env)
        self.run.recorder.masker.add_variables(variables, self.run.loaded.workflow.secrets, f"{self.key}.")
        return variables

    def learn_secrets(self, field: str, value: Any) -> None:
        """Mask from here on those parts of its `field` that will reach a secret variable."""
        for start, flow in secret_flows(self.run.loaded).of(self.place.id):
            if start == field:
                self.run.recorder.masker.add_found(flow.secrets_in(f"{self.key}.{field}", value))

    def start(self, folder: str | None = None, agent: str | None = None) -> None:
        self._started, self.folder = time.monotonic(), folder
        started = NodeStarted(**self.identity, kind=self.kind, parent=self.scope.parent.key, folder=folder, agent=agent)
        self.run.recorder.emit(started)

    def succeed(self, output: Any) -> None:
        if output is not NO_OUTPUT and not isinstance(output, Stored):
            self.learn_secrets("output", output)
        self.result.output = output if output is NO_OUTPUT else self.run.recorder.keep(output, self.path)
        self.result.status = "succeeded"

    def fail(self, error: Exception) -> Failure:
        failure = as_failure(error)
        has_logs = self.folder and self.result.facts.stdout and not failure.info.node
        log = str(self.run.recorder.folder.path / str(self.folder)) if has_logs else None
        failure.note(worktree=self.scope.worktree and self.scope.worktree.folder)
        failure.note(node=self.path, source=self.run.loaded.source_of(self.place), log=log)
        self.result.status, self.result.failure = "failed", failure
        self.result.handled, self.result.output = None, NO_OUTPUT
        self._ended = self._ended or time.monotonic()
        return failure

    def _finish(self) -> None:
        result = self.result
        if result.status == "pending":
            return
        inner = self.as_parent.results("nodes", "finally", "branch")
        ran_itself = self.kind not in (*LOOP_KINDS, "group", "worktree") and result.status != "skipped"
        result.reused = result.status == "succeeded" and any(each.reused for each in inner)
        result.reused &= all(each.reused or each.status == "skipped" for each in inner)
        result.stamp = self._stamp(ran_itself or (result.failure is not None and self.kind != "for_each"))
        has_output, is_stored = result.output is not NO_OUTPUT, isinstance(result.output, Stored)
        ended = self._ended or time.monotonic()
        self.run.recorder.emit(
            NodeFinished(
                **self.identity,
                **vars(result.facts),
                kind=self.kind,
                parent=self.scope.parent.key,
                role=self.role,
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
                fingerprint=self.fingerprint(whole=reuse.rests_on_whole(result.status, self.kind)),
                stamp=result.stamp,
            )
        )

    def _stamp(self, is_new_work: bool) -> str:
        result, scope = self.result, self.scope
        if is_new_work and not scope.always_run:
            return digest(self.run.attempt, self.key)
        # A command that failed has no output, but its followers may read what it printed.
        seen = result.facts.stdout if result.output is NO_OUTPUT else result.output
        inner = [] if scope.always_run else sorted(each.stamp for each in self.as_parent.results("nodes", "branch"))
        return digest(scope.basis, result.status, inner, reuse.value_digest(self.run, seen))


def as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    return InternalError("sandrun itself failed; please report this", detail="".join(traceback.format_exception(error)))

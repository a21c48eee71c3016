"""Judges the work of one execution by what its node expects of it: `output_schema` and `expect`."""

import asyncio
import glob
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from sandrun.engine.execution import NodeExecution
from sandrun.engine.results import NO_OUTPUT
from sandrun.engine.scope import Scope
from sandrun.engine.tree_watch import TreeWatch
from sandrun.errors import ExpectationError, Failure, OutputError
from sandrun.nodes.leaf import Waiting
from sandrun.process.loop import outlast_cancellation


class Expectations:
    """Surrounds the work of a leaf or a group. Its `scope` and `render` have the node's own `env` and `cwd`."""

    def __init__(self, execution: NodeExecution, outer: Scope) -> None:
        self._execution = execution
        self._attempt = execution.attempt
        self._spec = execution.node.spec
        self.scope = self._attempt.rendering.own_scope(execution.node, outer)
        self.render = self._attempt.rendering.renderer(execution.node, self.scope)
        self.output: Any = NO_OUTPUT
        self.tree = TreeWatch(execution, self.scope)
        self._expected_files: list[tuple[str, str]] = []
        if self._spec.expect:
            self._expected_files = [self._file_pattern(source) for source in self._spec.expect.files]

    def _file_pattern(self, source: str) -> tuple[str, str]:
        """Returns the name as it reads, and as a glob in which only the author's own text is special."""
        as_glob = self.render.text(source, "expect.files", lambda value, _: glob.escape(value))
        return self.render.text(source, "expect.files"), as_glob

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """The body does the work and sets `output`. On the way out that is judged, and the execution succeeds."""
        await self.tree.begin()
        with self.tree.working():
            try:
                yield
            except Failure as failure:
                # The others stop now, not once git has answered.
                self.scope.failure_scope.abort(self._execution.fail(failure))
                await self._record_changes()
                raise
            except (asyncio.CancelledError, Waiting):
                await self._record_changes()
                raise
            # The work is done: a cancellation now must not make it look undone.
            await outlast_cancellation(asyncio.ensure_future(self._judge()))

    async def _record_changes(self) -> None:
        """Records the changes of work that has not ended well. What goes wrong here must not hide why it did not."""

        async def end_watch() -> None:
            try:
                await self.tree.end()
            except ExpectationError:
                pass  # There is no verdict to give any more.
            except Failure as second:
                self._attempt.warn(second.info.message, self._execution.path)

        if self.tree.is_watching:
            await outlast_cancellation(self._attempt.ending.start_cleanup(end_watch()))

    async def _judge(self) -> None:
        await self.tree.end()
        output = self._as_checked_data(self.output)
        self._check_files()
        await self.tree.require_expected_changes()
        self.tree.warn_if_idle(self.output)
        self._execution.succeed(output)

    def _as_checked_data(self, output: Any) -> Any:
        spec = self._spec
        if spec.output_schema is None:
            return output
        from sandrun.workflow.schemas import checked, parse_output  # Only a node with a schema loads this.

        if output is NO_OUTPUT:
            raise OutputError("there is no output to check against `output_schema`, as the last node failed")
        value = self._attempt.recorder.load(output)
        try:
            if not isinstance(value, str) or (spec.output_form == "data" and _takes_text(spec.output_schema)):
                return checked(value, spec.output_schema)
            return parse_output(value, spec.output_schema, in_prose=spec.output_form != "text")
        except OutputError as error:
            if self._execution.folder and isinstance(value, str):
                recorder = self._attempt.recorder
                recorder.write_masked(f"{self._execution.folder}/answer.txt", [recorder.masker.mask_text(value)])
                error.note(reported=recorder.masker.clip(value, 500), hint="the raw answer is the log's answer.txt")
            raise

    def _check_files(self) -> None:
        cwd = self.scope.workplace.cwd
        found = []
        missing = []
        for name, pattern in self._expected_files:
            if name and os.path.exists(cwd / name):
                found.append(glob.escape(str(cwd / name)))
            elif name and next(glob.iglob(pattern, root_dir=cwd, recursive=True), ""):
                found.append(os.path.join(glob.escape(str(cwd)), pattern))
            else:
                missing.append(name)
        if missing:
            raise ExpectationError(f"`expect.files` did not find {', '.join(map(repr, missing))} in {cwd}")
        self._execution.result.expected_files = tuple(found)


def _takes_text(schema: dict[str, Any]) -> bool:
    return "string" in schema.get("type", "string")

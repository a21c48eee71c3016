"""What stands around one execution of a node: `env`, `cwd`, `output_schema` and `expect`."""

import asyncio
import glob
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from sandrun.engine.results import NO_OUTPUT
from sandrun.engine.scope import Scope
from sandrun.engine.unit import Unit
from sandrun.errors import ExpectationError, Failure, GitError, OutputError, TemplateError
from sandrun.events import Notice, TreeNoted, TreeState, lasting
from sandrun.process.shield import outlast_cancellation
from sandrun.workflow.models import AgentNode, RunNode, ValueNode
from sandrun.workspace.git import repository_of


class Execution:
    def __init__(self, unit: Unit, outer: Scope) -> None:
        self._unit, self._run, self._node = unit, unit.run, unit.place.node
        self.scope = self._own_scope(outer)
        self.render = self._run.renderer(unit.place, self.scope)
        self.output: Any = NO_OUTPUT
        expect, repeat = self._node.expect, self._node.repeat
        self._expects_changes = expect.changes if expect and expect.changes != "any" else None
        self._tree_decides = self._expects_changes is not None or bool(repeat and repeat.patience)
        self._expected_files = [self._file_pattern(source) for source in expect.files] if expect else []

    def _own_scope(self, outer: Scope) -> Scope:
        run, place, node = self._run, self._unit.place, self._node
        if not node.env and not node.cwd:
            return outer
        scope = replace(outer, env={**outer.env, **self._unit.own_variables(outer)})
        if node.cwd is None:
            return scope
        if not (folder := run.renderer(place, scope).text(node.cwd, "cwd")):
            raise TemplateError("`cwd` is empty once its template is rendered")
        folder = os.path.expanduser(folder) if node.cwd.startswith("~") else folder
        return replace(scope, cwd=(outer.cwd / folder).resolve() if "\0" not in folder else outer.cwd / folder)

    def _file_pattern(self, source: str) -> tuple[str, str]:
        """The name as it reads, and as a glob in which only the author's own text is special."""
        as_glob = self.render.text(source, "expect.files", lambda value, _: glob.escape(value))
        return self.render.text(source, "expect.files"), as_glob

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Set `output` inside. On the way out it is checked, and the unit succeeds."""
        before = await self._tree_before()
        try:
            yield
        except Failure as failure:
            # The others stop now, not once git has answered.
            self.scope.lane.abort(self._unit.fail(failure))
            with suppress(Failure):
                await self._note_changes(before)
            raise
        # The work is done: a cancellation now must not make it look undone.
        await outlast_cancellation(asyncio.ensure_future(self._settle(before)))

    async def _settle(self, before: TreeState | None) -> None:
        await self._note_changes(before)
        output = self._as_checked_data(self.output)
        self._check_files()
        if self._expects_changes is not None and before:
            await self._check_changes(before)
        self._unit.succeed(output)

    def _may_edit(self) -> bool:
        node = self._node
        return isinstance(node, RunNode) or (isinstance(node, AgentNode) and node.permissions != "read-only")

    async def _tree_before(self) -> TreeState | None:
        run = self._run
        if run.is_rehearsal or not (self._tree_decides or self._may_edit()):
            return None
        repository = repository_of(self.scope.cwd)
        if self._tree_decides and repository is None:
            raise ExpectationError(
                f"`expect.changes` and `patience` need a git repository; {self.scope.cwd} is in none"
            )
        if repository is None or (repository in run.unwatchable_trees and not self._tree_decides):
            return None
        try:
            tree = await (run.trees.state if self._tree_decides else run.trees.recent_state)(repository)
        except GitError as error:
            self._cannot_watch(repository, error)
            return None
        if self._expects_changes is not None:
            noted = run.history.trees_before_cut.get(self._unit.key, tree)
            run.recorder.emit(TreeNoted(**self._unit.identity, tree=noted))
        return tree

    async def _note_changes(self, before: TreeState | None) -> None:
        if before is None:
            return
        trees = self._run.trees
        # An attempt that was cut off never looked at its changes, so they count as this one's.
        start = self._run.history.trees_before_cut.get(self._unit.key, before)
        try:
            after = await trees.state(before.repository)
            try:
                self._unit.result.changes = await trees.changes(start, after)
            except GitError:
                self._unit.result.changes = await trees.changes(before, after)  # That attempt's commit is gone.
        except GitError as error:
            self._cannot_watch(before.repository, error)

    def _cannot_watch(self, repository: str, error: GitError) -> None:
        if self._tree_decides:
            raise ExpectationError(f"the changes cannot be checked: {error}")
        if repository not in self._run.unwatchable_trees:
            self._run.unwatchable_trees.add(repository)
            self._run.recorder.emit(Notice(message=f"a resume will not notice lost edits here: {error}"))

    def _as_checked_data(self, output: Any) -> Any:
        node = self._node
        if node.output_schema is None:
            return output
        from sandrun.workflow.schemas import checked, parse_output

        if output is NO_OUTPUT:
            raise OutputError("there is no output to check against `output_schema`, as the last node failed")
        value = self._run.recorder.load(output)
        try:
            if not isinstance(value, str) or (isinstance(node, ValueNode) and _takes_text(node.output_schema)):
                return checked(value, node.output_schema)
            return parse_output(value, node.output_schema, in_prose=not isinstance(node, RunNode))
        except OutputError as error:
            if self._unit.folder and isinstance(value, str):
                recorder, file = self._run.recorder, f"{self._unit.folder}/answer.txt"
                recorder.write_masked(file, [recorder.masker.mask_text(value)])
                error.note(reported=recorder.masker.clip(value, 500), hint="the raw answer is the log's answer.txt")
            raise

    def _check_files(self) -> None:
        cwd = self.scope.cwd
        missing = [
            name
            for name, pattern in self._expected_files
            if not name
            or not (os.path.exists(cwd / name) or next(glob.iglob(pattern, root_dir=cwd, recursive=True), ""))
        ]
        if missing:
            raise ExpectationError(f"`expect.files` did not find {', '.join(map(repr, missing))} in {cwd}")

    async def _check_changes(self, before: TreeState) -> None:
        changed = [change.path for change in lasting(self._unit.result.changes)] or await self._earlier_changes(before)
        if self._expects_changes and not changed:
            raise ExpectationError("it was expected to change the git tree, but changed nothing")
        if changed and not self._expects_changes:
            shown = "\n".join(changed[:20] + [f"and {len(changed) - 20} more"] * (len(changed) > 20))
            raise ExpectationError("it was expected to leave the git tree as it was, but changed", detail=shown)

    async def _earlier_changes(self, tree: TreeState) -> list[str]:
        """The files that this node changed in earlier attempts and that still differ."""
        earlier = self._run.history.changes.get(self._unit.key, [])
        first = {change.path: change for change in reversed(earlier) if change.repository == tree.repository}
        try:
            now = await self._run.trees.contents(tree.repository, first) if first else {}
        except GitError as error:
            raise ExpectationError(f"the changes cannot be checked: {error}") from None
        return [path for path, change in first.items() if now.get(path) not in (change.before, change.committed)]


def _takes_text(schema: dict[str, Any]) -> bool:
    return "string" in schema.get("type", "string")

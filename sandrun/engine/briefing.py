"""What an editing agent is told beside its prompt, and what it may run because of that.

A check that is only plain words is allowed as it stands. No CLI's rules can describe the others, with their pipes,
variables and folders, without allowing far more. Each of those becomes a script, and the agent may run just that.
"""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from sandrun.engine.scope import Rendering, Scope
from sandrun.errors import ErrorInfo, MergeError, TemplateError
from sandrun.nodes.agent.spec import AgentNode, provider_named
from sandrun.nodes.leaf import Briefing
from sandrun.providers.answers import BLOCKED
from sandrun.providers.base import script_command
from sandrun.text import as_code_block, digest, to_bytes
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.models import BaseNode

if TYPE_CHECKING:
    from sandrun.nodes.command import RunNode

_IF_BLOCKED = (
    "Get there by doing the task, not by weakening a check or its tests. "
    f"If that cannot be done honestly, say why, and end with {BLOCKED} in that case only."
)
_NOT_LANDED = (
    "Your work is still in the files, but it could not land, as other work has landed first. That is now merged in. "
    "Make the two work together: keep what both meant to do, and leave no conflict marker. A conflict without markers "
    "counts as resolved once you have written, `touch`ed or deleted its file. You need not commit."
)
_NO_STASH = "Do not use `git stash`: this worktree shares its stash with other people's work."


class _Check(NamedTuple):
    """A check as the agent is told of it."""

    command: str
    cwd: Path
    variables: dict[str, str]
    """The check's variables that the agent lacks, or has with another value."""

    def as_script(self) -> str:
        exports = [f"export {shlex.quote(f'{name}={value}')}" for name, value in self.variables.items()]
        start = ["#!/usr/bin/env bash", "set -eo pipefail", f"cd {shlex.quote(str(self.cwd))}"]
        return "\n".join([*start, *exports, self.command, ""])


class Briefer:
    """Briefs one agent node, in a run or in a dry run."""

    def __init__(self, node: GraphNode, scope: Scope, rendering: Rendering) -> None:
        """`scope` has the node's own `env` and `cwd` already."""
        self.node = node
        self.scope = scope
        self.rendering = rendering

    def briefing(self, spec: BaseNode, folder: Path) -> Briefing:
        """Returns what the agent is told and may run. The caller is to write its scripts, whose paths are in `folder`.

        `spec` is the node's settings for the agent of its list that is about to be called.
        """
        if not (isinstance(spec, AgentNode) and spec.may_edit):
            return Briefing()
        paragraphs: list[str] = []
        commands: list[str] = []
        scripts: dict[Path, str] = {}
        for check in self._checks():
            paragraph = f"When you are done, this check must pass:\n{as_code_block(check.command)}"
            parts = [part.strip() for part in check.command.split("&&")]
            script = folder / f"check-{digest(check.as_script())[:10]}" / "run"
            if check.cwd == self.scope.workplace.cwd and not check.variables and self._can_allow(parts, spec):
                paragraph += "\nYou may run it yourself."
                commands += parts
            elif self.rendering.masker.holds_secret(to_bytes(check.as_script())):
                paragraph += "\nYou cannot run it yourself, as it needs a secret that you are not given."
            elif self._can_allow([str(script).replace(" ", "_")], spec):  # Quotes make it one word.
                command = script_command(script)
                paragraph += f"\nTo run it yourself, in its own folder and environment, use this command: {command}"
                commands.append(command)
                scripts[script] = check.as_script()
            paragraphs.append(paragraph)
        if paragraphs:
            paragraphs.append(_IF_BLOCKED)
        paragraphs += self._rules(spec)
        if self.scope.feedback:
            paragraphs.append(self.scope.feedback)
        return Briefing("\n\n".join(paragraphs), list(dict.fromkeys(commands)), scripts)

    def _can_allow(self, commands: list[str], spec: AgentNode) -> bool:
        """Tells whether the agent can be allowed just these commands. A declared provider is trusted to do so."""
        if spec.permissions == "full":
            return True
        declared = self.scope.file.loaded.workflow.providers
        provider = provider_named(str(spec.agent), declared)
        if not (provider.takes_allow or spec.agent in declared) or any(map(provider.allow_problem, commands)):
            return False
        # The CLIs do not agree on whether a leading `NAME=value` is a part of the command.
        return not any("=" in command.split()[0] for command in commands)

    def _rules(self, spec: AgentNode) -> Iterator[str]:
        for holder in self.node.protectors:
            globs = holder.spec.protect
            files = "tests and test settings"
            if isinstance(globs, list):
                files = f"files that match {', '.join(globs)}"
            yield f"Do not change or delete the existing {files}. You may add new ones."
        if self.scope.workplace.worktree and _may_run_git(spec):
            yield _NO_STASH

    def _checks(self) -> list[_Check]:
        """Returns each check that judges the agent, once. One that reads a value not known yet is left out."""
        checks: list[_Check] = []
        for judge in self.node.judges:
            with suppress(TemplateError):
                check = self._resolve(judge)
                if check not in checks:
                    checks.append(check)
        return checks

    def _resolve(self, judge: GraphNode) -> _Check:
        assert judge.parent
        spec = cast("RunNode", judge.spec)
        scope = self.scope
        if judge.parent is not self.node:
            scope = scope_inside(judge.parent, self.scope, self.rendering)
        scope = self.rendering.own_scope(judge, scope)
        variables = {name: value for name, value in scope.env.declared.items() if self.scope.env.get(name) != value}
        # A check outside the agent's worktree is to be tried on the files inside it.
        folder = scope.moved_into(self.scope).workplace.cwd
        return _Check(spec.as_typed(self.rendering.renderer(judge, scope)), folder, variables)


def feedback_on(error: ErrorInfo) -> str:
    """Returns what the next round's agents are told about that failure."""
    if error.type == MergeError.__name__:
        return f"{_NOT_LANDED}\n{as_code_block(error.message)}"
    return f"The last round's work is still in the files, but it failed:\n{as_code_block(error.message)}"


def scope_inside(holder: GraphNode, here: Scope, rendering: Rendering) -> Scope:
    """Finds the scope in which the check of `holder` runs, starting from the scope of a node that it judges.

    `holder` is a group around that node, a `uses` node that led to its file, or a node that has not started yet.
    """
    for group in here.groups:
        if group.node is holder:
            return group.scope
    file = here.file
    while file.caller:
        if file.loaded.graph.root.parent is holder:
            return file.caller
        file = file.caller.file
    around = holder
    while around.section == "branch":  # An error branch runs beside the node that failed, not inside it.
        assert around.parent
        around = around.parent
    assert around.parent
    return rendering.own_scope(holder, scope_inside(around.parent, here, rendering))


def _may_run_git(spec: AgentNode) -> bool:
    """Tells whether the agent may run git. With leave only to edit, no CLI lets it write to the repository."""
    return spec.permissions == "full" or any(command.split()[0] == "git" for command in spec.allow or ())

"""What an editing agent is told beside its prompt, and what it may run because of that."""

import re
from collections.abc import Callable
from contextlib import suppress

from sandrun.engine.scope import Scope
from sandrun.errors import TemplateError
from sandrun.nodes.agent.spec import agents_of
from sandrun.nodes.command import RunNode
from sandrun.nodes.contexts import Briefing
from sandrun.providers.completion import BLOCKED
from sandrun.text import as_code_block
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.templates import Renderer

RendererFor = Callable[[GraphNode, Scope], Renderer]

_IF_BLOCKED = (
    "Make it pass by doing the task, not by weakening the check or its tests. "
    f"If that cannot be done honestly, say why, and end with {BLOCKED} in that case only."
)
_NO_STASH = "Do not use `git stash`: this worktree shares its stash with other people's work."
_BETWEEN_COMMANDS = r"&&|\|\||[;|\n(]"
_FIRST_PLAIN_WORDS = re.compile(
    r"\s*(?:(?:!|\{|if|then|else|do|\w+=\S*)\s+)*([\w./@+][\w./@+:=-]*(?: +[\w./@+:=-]+)*)(?![^\s)])"
)
_NO_PROGRAMS = {"fi", "done", "esac", "for", "while", "case", "exit", "set", "export"}


def briefing_for(node: GraphNode, scope: Scope, renderer: RendererFor) -> Briefing:
    if not (node.spec.calls_agent and node.spec.may_edit):
        return Briefing()
    commands = list(dict.fromkeys(filter(None, (_command(each, scope, renderer) for each in node.judges))))
    paragraphs = []
    if commands:
        must_pass = "\n".join(map(as_code_block, commands))
        paragraphs += [f"When you are done, this check must pass. You may run it yourself.\n{must_pass}", _IF_BLOCKED]
    if (holder := node.protected_by) and (globs := holder.spec.protect):
        files = f"files that match {', '.join(globs)}" if isinstance(globs, list) else "tests and test settings"
        paragraphs.append(f"Do not change or delete the existing {files}. You may add new ones.")
    if scope.worktree and _may_run_git(node):
        paragraphs.append(_NO_STASH)
    if scope.feedback:
        paragraphs.append(scope.feedback)
    return Briefing("\n\n".join(paragraphs), [each for command in commands for each in programs_in(command)])


def _may_run_git(node: GraphNode) -> bool:
    """No CLI lets an agent that may only edit write to the repository."""
    return any(
        each.permissions == "full" or any(command.split()[0] == "git" for command in each.allow or ())
        for each in agents_of(node)
    )


def _command(check: GraphNode, scope: Scope, renderer: RendererFor) -> str | None:
    """None for one whose arguments are not known yet."""
    assert isinstance(check.spec, RunNode)
    while scope.file.caller and scope.file.loaded.graph.prefix != check.graph.prefix:
        scope = scope.file.caller
    with suppress(TemplateError):
        return check.spec.as_typed(renderer(check, scope))
    return None


def programs_in(script: str) -> list[str]:
    """Each command of a script as an entry of `allow`: its words, up to the first that is not plain."""
    without_quoted = re.sub(r"""'[^']*'|"[^"]*"|(?:^|\s)#.*""", ' ""', script.replace("\\\n", " "))
    matches = map(_FIRST_PLAIN_WORDS.match, re.split(_BETWEEN_COMMANDS, without_quoted))
    commands = (match[1] for match in matches if match)
    return list(dict.fromkeys(each for each in commands if each.split()[0] not in _NO_PROGRAMS))

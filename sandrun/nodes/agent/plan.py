"""Renders an agent node into the prompt and the command of one call. Nothing is started here."""

import os
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from sandrun.errors import TemplateError
from sandrun.event_values import Usage
from sandrun.git.layout import layout_of, repository_of
from sandrun.nodes.agent.keys import AgentKeys
from sandrun.nodes.leaf import PrepareContext
from sandrun.process.spawn import Command
from sandrun.providers.base import Call, CliFiles, Launch, Provider, Resume
from sandrun.providers.registry import ECHO
from sandrun.text import to_bytes

_SHARED_BY_WORKTREES = ("git stash",)
_TAKING_OVER = (
    "Another agent began this task and was cut off. Some of its work may be done already, "
    "so look at the present state first and go on from there."
)


class CallPlan(NamedTuple):
    """All that is known of a call before it starts."""

    spec: AgentKeys
    provider: Provider
    call: Call
    prompt: str
    launch: Launch
    command: Command
    files: CliFiles
    stream_format_name: str
    """The name of the CLI whose stream the call prints, or `text`."""
    session_so_far: Usage
    """What the session that it carries on has used."""
    declared_variables: Collection[str]
    warnings: list[str]
    given: dict[str, Any]
    """What the record and --dry-run show of the call."""


def render_prompt(spec: AgentKeys, context: PrepareContext, provider: Provider) -> str:
    """The node's prompt with what sandrun adds to it. No value in it can act as a command or a mention."""
    assert spec.prompt
    mark = provider.mentions.mark if provider.mentions else str
    prompt = context.render.text(spec.prompt, "prompt", lambda value, _: mark(value))
    if not prompt.strip():
        raise TemplateError("the prompt is empty once its template is rendered")
    if prompt.lstrip().startswith("/") and not spec.prompt.lstrip().startswith("/"):
        prompt = provider.slash_guard + prompt
    if context.agent.briefing.text and spec.agent != ECHO:
        prompt = _with_paragraph(prompt, mark(context.agent.briefing.text))
    if context.agent.is_taking_over:
        prompt = _with_paragraph(prompt, _TAKING_OVER)
    if spec.output_schema is not None:
        from sandrun.workflow.schemas import request_for

        prompt = _with_paragraph(prompt, mark(request_for(spec.output_schema)))
    if provider.mentions:
        return provider.mentions.escape_marked(
            prompt, lambda name: os.path.lexists(context.on_host(context.cwd / name))
        )
    return prompt


def _with_paragraph(prompt: str, paragraph: str) -> str:
    return f"{prompt.rstrip()}\n\n{paragraph}\n"


def render_model(spec: AgentKeys, context: PrepareContext) -> str | None:
    return spec.model and context.render.text(spec.model, "model")


def plan_call(spec: AgentKeys, context: PrepareContext, provider: Provider, prompt: str) -> CallPlan:
    """`context` is as the CLI will see it, and `prompt` comes from `render_prompt`."""
    assert spec.permissions
    allow, warnings = _allowed_commands(spec, context, provider)
    exact = to_bytes(prompt)
    prompt = exact.decode(errors="replace")  # A CLI may refuse bytes that are not UTF-8.
    if to_bytes(prompt) != exact:
        warnings.append("the prompt has bytes that are not UTF-8; the agent gets U+FFFD in their place")
    model = render_model(spec, context)
    if is_free(str(spec.agent), model, context.agent.free_models):
        provider = provider._replace(is_free=True)
    call = Call(
        model=model,
        permissions=spec.permissions,
        args=[context.render.text(item, "args") for item in spec.args],
        cwd=context.cwd,
        env=context.env,
        artifacts=context.run_folder.artifacts,
        folder=context.folder,
        shared_folder=context.folder if context.sandbox else context.folder.parent,
        resume=_resume(spec, context, provider),
        allow=allow,
        scripts=list(context.agent.briefing.scripts),
        deny=_SHARED_BY_WORKTREES if _is_in_linked_worktree(context.cwd) else (),
        effort=spec.effort,
        usd_left=None if provider.is_free else context.agent.usd_left,
    )
    launch = provider.launch(call)
    env = {**context.env, **launch.env}
    given: dict[str, Any] = {"argv": launch.argv, "prompt": prompt}
    format_name = str(spec.agent)
    if format_name in context.agent.providers:
        format_name = context.agent.providers[format_name].format
        given["format"] = format_name  # Those who read the log need it.
    return CallPlan(
        spec=spec,
        provider=provider,
        call=call,
        prompt=prompt,
        launch=launch,
        command=Command(launch.argv, context.cwd, env, to_bytes(prompt)),
        files=CliFiles(env, context.cwd, context.on_host, time.time()),
        stream_format_name=format_name if provider.format else "text",
        session_so_far=context.agent.session.total if context.agent.session else Usage(),
        declared_variables=context.declared,
        warnings=warnings,
        given=given,
    )


def is_free(agent: str, model: str | None, free_models: Iterable[str]) -> bool:
    """Tells whether `free_models` lists a call's model. A call that names no model goes by its agent's name."""
    name = model or agent
    return any(name == entry or fnmatchcase(name, entry) for entry in free_models)


def _allowed_commands(spec: AgentKeys, context: PrepareContext, provider: Provider) -> tuple[list[str], list[str]]:
    """Returns the commands to allow, and a warning for each one that the CLI cannot take.

    Only a template can give such a command, as a literal one is refused when the workflow is loaded.
    """
    if spec.permissions == "full":
        return [], []
    allowed = []
    warnings = {}
    for entry in spec.allow or []:
        command = context.render.text(entry, "allow")
        problem = provider.allow_problem(command)
        if problem and provider.takes_allow:
            warnings[command] = f"not allowed, as {problem}"
        else:
            allowed.append(command)
    allowed += [command for command in context.agent.briefing.commands if command not in allowed]
    return allowed, list(warnings.values())


def _resume(spec: AgentKeys, context: PrepareContext, provider: Provider) -> Resume | None:
    if context.agent.session is None:
        return None
    assert spec.session
    resume = Resume(spec.session.mode, context.agent.session.id)
    if resume.mode == "fork" and provider.session_files:
        folder, pattern = provider.session_files(context.env, resume.session_id)
        on_host = context.on_host(folder)
        # A continued session may have several files, of which the largest holds the conversation.
        file = max(on_host.glob(pattern), key=lambda each: each.lstat().st_size, default=on_host / pattern)
        return replace(resume, file=folder / file.relative_to(on_host))
    return resume


def _is_in_linked_worktree(cwd: Path) -> bool:
    tree = repository_of(cwd)
    if tree is None or os.path.isdir(f"{tree}/.git"):
        return False
    with suppress(OSError):
        layout = layout_of(tree)
        return layout.own != layout.common
    return False

"""`-p` and the flags that go with it: the ordinary workflow that they stand for."""

import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sandrun.attempt.preflight import load_checked
from sandrun.attempt.preparation import AttemptRequest
from sandrun.cli.exits import SECRETS
from sandrun.cli.flags import PROMPT_INPUT, PromptFlags
from sandrun.errors import InputError, UsageError
from sandrun.providers.registry import CLIS
from sandrun.workflow.document import as_yaml
from sandrun.workflow.fields import NAME_PATTERN, NAME_RULE
from sandrun.workflow.inputs import STDIN, read_stdin
from sandrun.workflow.load import INLINE_FILE, LoadedWorkflow
from sandrun.workflow.options import Overrides

_ROUNDS = 3


def load_task(flags: PromptFlags, request: AttemptRequest) -> tuple[LoadedWorkflow, AttemptRequest]:
    """Returns the workflow, and the request with the prompt among its inputs."""
    assert flags.prompt
    workflow = _build_workflow(flags, request.inputs, request.overrides)
    loaded = load_checked(INLINE_FILE, request.overrides, inline=workflow)
    inputs: dict[str, str | Path] = {PROMPT_INPUT: flags.prompt[0], **request.inputs}
    for name, value in request.inputs.items():
        if value == STDIN:
            inputs[name] = _piped_text(name)
    return loaded, replace(request, inputs=inputs)


def as_workflow_file(workflow: dict[str, Any], inputs: Mapping[str, Any]) -> str:
    """Returns the workflow as masked YAML. The prompt becomes its input's default, so that the file runs as it is."""
    declared = workflow["inputs"] | {PROMPT_INPUT: {"default": inputs[PROMPT_INPUT]}}
    return as_yaml(SECRETS.mask(workflow | {"inputs": declared}))


def _piped_text(name: str) -> str:
    """Reads the input `name` from stdin, and refuses it if it is empty.

    A workflow file could test for that with `when`, but here it would be a paid call about nothing.
    """
    try:
        text = read_stdin()
    except ValueError as error:
        raise InputError(f"the input `{name}`: {error}") from None
    if not text.strip():
        raise InputError(f"the input `{name}`: stdin is empty, so the agent would have nothing to work on")
    return text


def _build_workflow(flags: PromptFlags, input_names: Iterable[str], overrides: Overrides) -> dict[str, Any]:
    inputs: dict[str, Any] = {PROMPT_INPUT: {}}
    prompt = _reference(PROMPT_INPUT)
    for name in input_names:
        _require_usable_name(name)
        inputs[name] = {}
        prompt += f"\n\n<{name}>\n{_reference(name)}\n</{name}>"

    task: dict[str, Any] = {}
    if overrides.agent or not _settings_name_an_agent():
        task["agent"] = overrides.agent or _only_installed_agent()
    if overrides.model:
        task["model"] = overrides.model
    task["prompt"] = prompt
    if flags.check:
        task["check"] = flags.check[0]
        task["repeat"] = {"max": flags.rounds or _ROUNDS}
    if flags.worktree or flags.merge:
        task["worktree"] = {"message": _reference(PROMPT_INPUT)}
    if flags.merge:
        task["worktree"]["merge"] = True
    return {"name": "prompt", "inputs": inputs, "nodes": {"task": task}}


def _reference(input_name: str) -> str:
    return "{{ inputs." + input_name + " }}"


def _require_usable_name(name: str) -> None:
    if name == PROMPT_INPUT:
        raise UsageError(f"-i: `{PROMPT_INPUT}` is the input that -p sets; choose another name")
    if not re.fullmatch(NAME_PATTERN, name, re.ASCII):
        raise UsageError(f"-i: `{name}` is not a valid name; {NAME_RULE}")


def _settings_name_an_agent() -> bool:
    bare = load_checked(INLINE_FILE, Overrides(), is_to_run=False, inline={"nodes": {"task": {"value": None}}})
    return bare.workflow.defaults.first_agent is not None


def _only_installed_agent() -> str:
    installed = [name for name, provider in CLIS.items() if shutil.which(provider.program)]
    if not installed:
        raise UsageError("no agent CLI is installed; `sandrun doctor` says how to get one")
    if len(installed) > 1:
        fix = f"pass --agent {installed[0]}, or write `defaults: {{agent: {installed[0]}}}` in .sandrun/settings.yaml"
        raise UsageError(f"several agents are installed ({', '.join(installed)}); {fix}")
    return installed[0]

"""`validate`, `graph` and `schema`: the commands that tell of a workflow file without running it."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from sandrun.attempt.preflight import load_checked, missing_programs, workflow_warnings
from sandrun.attempt.worst_case import worst_case
from sandrun.cli.exits import REFUSED, SECRETS, SUCCEEDED, annotate_on_github
from sandrun.cli.flags import AgentOption, FileArgument
from sandrun.errors import WorkflowError
from sandrun.nodes.registry import KINDS
from sandrun.report.plans import as_mermaid, as_tree, describe_worst_case
from sandrun.report.terminal import put_text, say
from sandrun.text import plural
from sandrun.workflow.editor_schema import editor_schema
from sandrun.workflow.options import Overrides


def validate(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Workflow files.", readable=False)],
    agent: AgentOption = None,
) -> int:
    """Check workflow files, and print how long their clocks allow.

    \b
    Example:
      sandrun validate workflows/*.yaml
    """
    return max(_validate_one(file, agent) for file in files)


def _validate_one(file: Path, agent: str | None) -> int:
    try:
        loaded = load_checked(file, Overrides(agent=agent))
    except WorkflowError as error:
        problems = SECRETS.mask_text(str(error))
        say(problems, "red")
        annotate_on_github(WorkflowError.__name__, problems)
        return REFUSED
    clocks = describe_worst_case(worst_case(loaded))
    if loaded.open_inputs:
        inputs = ", ".join(f"inputs.{name}" for name in loaded.open_inputs)
        clocks = f"the keys that read {inputs} are checked when it runs"
    nodes = sum(node.section != "check" for node in loaded.graph.nodes.values())
    put_text(f"{file}: valid, {plural(nodes, 'node')}; {clocks}")
    warnings = workflow_warnings(loaded, os.environ)
    if "PATH" not in loaded.workflow.env:
        warnings += missing_programs(loaded, os.environ)
    for warning in warnings:
        say(SECRETS.mask_text(f"warning: {warning}"), "yellow")
    return SUCCEEDED


def graph(
    file: FileArgument,
    mermaid: Annotated[bool, Option("--mermaid", help="Print a Mermaid flowchart.")] = False,
    agent: AgentOption = None,
) -> None:
    """Print a workflow's shape, as a tree or for Mermaid.

    \b
    Examples:
      sandrun graph fix.yaml
      sandrun graph fix.yaml --mermaid > fix.mmd
    """

    loaded = load_checked(file, Overrides(agent=agent))
    lines = as_mermaid(loaded) if mermaid else as_tree(loaded)
    put_text(SECRETS.mask_text("\n".join(lines)))


def schema() -> None:
    """Print the JSON Schema of a workflow file, for editors.

    \b
    Example:
      sandrun schema > sandrun.schema.json
    and as a workflow's first line:
      # yaml-language-server: $schema=sandrun.schema.json
    """

    put_text(json.dumps(editor_schema(KINDS), indent=2))

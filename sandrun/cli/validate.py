import os
from pathlib import Path
from typing import Annotated

import typer

from sandrun.cli.exits import REFUSED, SECRETS, SUCCEEDED
from sandrun.cli.flags import AgentOption
from sandrun.errors import WorkflowError
from sandrun.report.terminal import on_github_actions, put_text, say
from sandrun.text import plural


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
    from sandrun.engine.planning.preflight import load_checked, missing_programs, workflow_warnings
    from sandrun.engine.planning.worst_case import worst_case
    from sandrun.report.github import annotate
    from sandrun.report.plans import describe_worst_case
    from sandrun.workflow.options import Overrides

    try:
        loaded = load_checked(file, Overrides(agent=agent))
    except WorkflowError as error:
        say(problems := SECRETS.mask_text(str(error)), "red")
        if on_github_actions():
            annotate(WorkflowError.__name__, problems)
        return REFUSED
    clocks = describe_worst_case(worst_case(loaded))
    if loaded.open_inputs:
        clocks = (
            f"the keys that read {', '.join(f'inputs.{name}' for name in loaded.open_inputs)} are checked when it runs"
        )
    nodes = sum(node.section != "check" for node in loaded.graph.nodes.values())
    put_text(f"{file}: valid, {plural(nodes, 'node')}; {clocks}")
    warnings = workflow_warnings(loaded, os.environ)
    if "PATH" not in loaded.workflow.env:
        warnings += missing_programs(loaded, os.environ)
    for warning in warnings:
        say(SECRETS.mask_text(f"warning: {warning}"), "yellow")
    return SUCCEEDED

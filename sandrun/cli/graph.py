from typing import Annotated

from typer import Option

from sandrun.cli.exits import SECRETS
from sandrun.cli.flags import AgentOption, FileArgument
from sandrun.report.terminal import put_text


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
    from sandrun.engine.planning.preflight import load_checked
    from sandrun.report.graph import as_mermaid, as_tree
    from sandrun.workflow.options import Overrides

    loaded = load_checked(file, Overrides(agent=agent))
    put_text(SECRETS.mask_text("\n".join((as_mermaid if mermaid else as_tree)(loaded))))

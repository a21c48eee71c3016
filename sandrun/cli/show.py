from typing import Annotated

import typer

from sandrun.cli.flags import AttemptOption, JsonFlag, RunArgument
from sandrun.cli.records import open_attempt
from sandrun.execution_id import without_labels
from sandrun.report.result import put_json
from sandrun.report.show import put_run, show_json
from sandrun.report.show_node import put_execution
from sandrun.report.terminal import put_text

NodeArgument = Annotated[
    str | None, typer.Argument(metavar="[NODE]", help="A node's id, or one round or item of it: `edit#2`, `review[0]`.")
]
AllFlag = Annotated[bool, typer.Option("--all", help="A row for every item and round, however many there are.")]


def show(
    run: RunArgument,
    node: NodeArgument = None,
    json: JsonFlag = False,
    attempt: AttemptOption = None,
    every: AllFlag = False,
) -> None:
    """Show a run, or what one node was given and gave back.

    \b
    Examples:
      sandrun show last
      sandrun show last 'edit#2'
    """
    node = node and without_labels(node)
    folder, state, chosen = open_attempt(run, attempt, node)
    if json:
        result = show_json(state, chosen, folder.path)
        if node is not None and chosen:
            node_id = chosen.executions[node].node if node in chosen.executions else node
            result["nodes"] = {node: result["nodes"][node_id].get("runs", {}).get(node) or result["nodes"][node_id]}
        put_json(result, folder.path)
    elif node is None or chosen is None:
        put_run(state, chosen, folder.path, folder.artifacts, every)
    elif executions := [each for each in chosen.executions.values() if node in (each.node, each.path)]:
        for execution in executions:
            put_execution(state, chosen, execution, folder.path)
    else:
        put_text(f"Node {node} did not run in attempt {chosen.started.attempt}.")

"""`show` and `logs`: the commands that read the record of one run. They load no engine."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer
from typer import Option

from sandrun.cli.flags import AttemptOption, JsonFlag, RunArgument
from sandrun.errors import UsageError
from sandrun.execution_id import ExecutionId, without_labels
from sandrun.records.attempts import Attempt
from sandrun.records.state import RunState
from sandrun.records.store import RunFolder, Store
from sandrun.records.transcripts import Form, read_logs
from sandrun.report.show import put_run, show_json
from sandrun.report.show_node import put_execution, put_logs
from sandrun.report.summary import put_json
from sandrun.report.terminal import put_text, warn
from sandrun.text import plural, suggest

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
            result["nodes"] = {node: _entry_of(node, chosen, result["nodes"])}
        put_json(result, folder.path)
    elif node is None or chosen is None:
        put_run(state, chosen, folder.path, folder.artifacts, every)
    else:
        executions = [each for each in chosen.executions.values() if node in (each.node, each.path)]
        for execution in executions:
            put_execution(state, chosen, execution, folder.path)
        if not executions:
            put_text(f"Node {node} did not run in attempt {chosen.number}.")


def _entry_of(name: str, attempt: Attempt, nodes: dict[str, Any]) -> Any:
    """Picks a node out of the JSON result, or one of its rounds or items."""
    if name not in attempt.executions:
        return nodes[name]
    entry = nodes[attempt.executions[name].node]
    return entry.get("runs", {}).get(name, entry)


def logs(
    run: RunArgument,
    node: NodeArgument = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    full: Annotated[bool, Option("--full", help="Do not shorten long tool calls and results.")] = False,
    raw: Annotated[bool, Option("--raw", help="Print an agent's stream in place of its transcript.")] = False,
    attempt: AttemptOption = None,
) -> None:
    """Print each agent's transcript, and what other nodes wrote.

    A transcript has the prompt, the messages, and the tool calls with their results. A group stands for all inside it.

    \b
    Example:
      sandrun logs last test --follow
    """
    node = node and without_labels(node)
    folder, _, chosen = open_attempt(run, attempt, node)
    # A run that has no attempt yet can still be followed.
    number = 1
    parents: Mapping[str, str | None] = {}
    if chosen:
        number = chosen.number
        parents = chosen.started.nodes
    named = ExecutionId.parse(node or "")

    def wanted(node_id: str | None, path: str) -> bool:
        if node is None:
            return True
        while node_id is not None and node_id != named.node:
            node_id = parents[node_id]
        return node_id is not None and ExecutionId.parse(path).is_within(named.steps)

    form: Form = "short"
    if raw:
        form = "raw"
    elif full:
        form = "full"
    put_logs(read_logs(folder, number, wanted, follow, form))


def open_attempt(name: str, number: int | None, node: str | None) -> tuple[RunFolder, RunState, Attempt | None]:
    """Opens that attempt of a run, or its latest, and checks that `node` is in it.

    The attempt is None if the run died before its first.
    """
    folder = Store().find(name)
    state = folder.read()
    if state.is_torn:
        warn(f"the last line of {folder.journal} was cut short and is passed over; all before it is intact")
    if number is not None and number > len(state.attempts):
        raise UsageError(f"run {folder.id} has only {plural(len(state.attempts), 'attempt')}")
    attempt = state.last_attempt
    if number:
        attempt = state.attempts[number - 1]
    known = []
    if attempt:
        known = [*attempt.started.nodes, *attempt.executions]
    if node is not None and node not in known:
        raise UsageError(f"run {folder.id} has no node `{node}`; {suggest(node, dict.fromkeys(known))}")
    return folder, state, attempt

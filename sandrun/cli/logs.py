from typing import Annotated

from typer import Option

from sandrun.cli.flags import AttemptOption, RunArgument
from sandrun.cli.records import open_attempt
from sandrun.cli.show import NodeArgument
from sandrun.execution_id import ExecutionId, without_labels
from sandrun.records.follow import Form, read_logs
from sandrun.report.logs import put_logs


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
    parents, named = chosen.started.nodes if chosen else {}, ExecutionId.parse(node or "")

    def wanted(node_id: str | None, path: str) -> bool:
        if node is None:
            return True
        while node_id is not None and node_id != named.node:
            node_id = parents[node_id]
        return node_id is not None and ExecutionId.parse(path).is_within(named.steps)

    form: Form = "raw" if raw else "full" if full else "short"
    put_logs(read_logs(folder, chosen.started.attempt if chosen else 1, wanted, follow, form))

"""Loads the workflow of a recorded run, for the commands that need it but do not run it."""

import os
from contextlib import suppress
from pathlib import Path

from sandrun.attempt.preflight import load_checked
from sandrun.attempt.preparation import inline_workflow_of
from sandrun.cli.exits import SECRETS
from sandrun.engine.definitions import acts_once_in_a_run, second_act_refusal
from sandrun.engine.secrets import add_env_secrets
from sandrun.errors import Refusal
from sandrun.events import NodeActed
from sandrun.records.state import RunState
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.options import Overrides


def load_recorded_workflow(state: RunState) -> LoadedWorkflow | None:
    """Returns the workflow as it is now, or None if it cannot be loaded. The next resume will say why not."""
    file = Path(state.created.file)
    inline = inline_workflow_of(state)
    if not (inline or file.is_file()):  # A pipe can be read only once.
        return None
    try:
        return load_checked(file, Overrides(), is_to_run=False, inline=inline)
    except Refusal:
        return None


def learn_secrets(state: RunState) -> None:
    """Has `SECRETS` mask the variables that the run's workflow declares secret."""
    loaded = load_recorded_workflow(state)
    if loaded:
        with suppress(Refusal):
            add_env_secrets(SECRETS, loaded, os.environ)


def foreseen_refusal(state: RunState, failed_act: NodeActed | None) -> str | None:
    """Returns why a resume without --force is sure to be refused, so that nobody waits for it in vain.

    `failed_act` is the `NodeActed` event of the node that failed the last attempt, if that node may have had an effect.
    """
    loaded = load_recorded_workflow(state)
    if loaded is None:
        return None
    try:
        loaded = loaded.with_inputs(state.attempts[-1].started.inputs if state.attempts else {})
    except Refusal:
        return None
    refusal = state.max_attempts_refusal(loaded.workflow.max_attempts)
    if refusal:
        return f"{refusal}; raise that, or pass --force"
    if failed_act is None:
        return None
    node = loaded.graph.nodes.get(failed_act.node)
    if node and acts_once_in_a_run(node):
        return str(second_act_refusal([failed_act.path], "start afresh"))
    return None

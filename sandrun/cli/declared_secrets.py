"""For the commands that mask text without running the workflow."""

import os
from contextlib import suppress
from pathlib import Path

from sandrun.cli.exits import SECRETS
from sandrun.errors import Refusal
from sandrun.records.state import RunState


def learn_secrets(state: RunState) -> None:
    """The variables that the workflow declares secret. What is wrong with the file, a resume will say."""
    from sandrun.engine.planning.preflight import load_checked
    from sandrun.engine.planning.preparation import inline_workflow_of
    from sandrun.engine.planning.secrets import add_env_secrets
    from sandrun.workflow.options import Overrides

    file, inline = Path(state.created.file), inline_workflow_of(state)
    if inline or file.is_file():
        with suppress(Refusal):
            add_env_secrets(SECRETS, load_checked(file, Overrides(), is_to_run=False, inline=inline), os.environ)

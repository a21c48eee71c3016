"""For the commands that mask text without running the workflow."""

import os
from contextlib import suppress
from pathlib import Path

from sandrun.cli.exits import SECRETS
from sandrun.errors import Refusal


def learn_secrets(file: Path) -> None:
    """The variables that the workflow declares secret. What is wrong with the file, a resume will say."""
    from sandrun.engine.planning.preflight import load_checked
    from sandrun.engine.planning.secrets import add_env_secrets
    from sandrun.workflow.options import Overrides

    if file.is_file():
        with suppress(Refusal):
            add_env_secrets(SECRETS, load_checked(file, Overrides(), is_to_run=False), os.environ)

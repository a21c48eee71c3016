"""Finds a run's secrets before anything is printed or stored."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sandrun.errors import TemplateError
from sandrun.masking import Masker
from sandrun.text import as_text
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.templates import Renderer, strings_in


def add_given_secrets(masker: Masker, loaded: LoadedWorkflow, inputs: Mapping[str, Any]) -> None:
    """Those in the environment and in `secret` inputs."""
    masker.add_variables(os.environ, loaded.workflow.secrets)
    for name, value in inputs.items():
        if loaded.workflow.inputs[name].secret and value is not None:
            masker.add(f"inputs.{name}", as_text(value))
            for location, text in strings_in(value):
                if location and len(text) >= 8 and text != location[-1]:
                    masker.add(".".join(map(str, ("inputs", name, *location))), text)


def add_declared_secrets(masker: Masker, loaded: LoadedWorkflow, env: Mapping[str, str], render: Renderer) -> None:
    """Those in the file's own `env` sections, as far as they are known before any node runs."""
    listed = loaded.workflow.secrets
    masker.add_variables(env, listed, "env.")
    for place in loaded.outline.places.values():
        for name, source in place.node.env.items():
            if all(read[0] in ("inputs", "env") for read in loaded.templates.reads(source)):
                with suppress(TemplateError):
                    masker.add_variables({name: render.text(source, name)}, listed, f"{place.id}.")

"""Finds a run's secrets before anything is printed or stored."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sandrun.engine.planning.secret_flows import secret_flows
from sandrun.engine.scope import Scope
from sandrun.errors import TemplateError
from sandrun.masking import Masker, labels_in
from sandrun.masking.credentials import Secrecy, credentials_in
from sandrun.text import as_text, to_bytes
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.templates import strings_in


def add_env_secrets(masker: Masker, loaded: LoadedWorkflow, env: Mapping[str, str]) -> None:
    masker.overrule([name for each in loaded.graph.graphs for name in each.workflow.not_secrets])
    masker.add_variables(env, loaded.graph.secrets)
    _add_given_flows(masker, loaded, "env", env)


def add_input_secrets(masker: Masker, loaded: LoadedWorkflow, inputs: Mapping[str, Any], owner: str = "") -> None:
    """`owner` sets the labels of a used file apart."""
    for name, value in inputs.items():
        if loaded.workflow.inputs[name].secret and value is not None:
            masker.add(f"{owner}inputs.{name}", as_text(value))
            for location, text in strings_in(value):
                if location and len(text) >= 8 and text != location[-1]:
                    masker.add(".".join(map(str, (f"{owner}inputs", name, *location))), text)
        masker.add_found(credentials_in(f"{owner}inputs.{name}", name, value), name)
    if not owner:
        _add_given_flows(masker, loaded, "inputs", inputs)


def _add_given_flows(masker: Masker, loaded: LoadedWorkflow, root: str, values: Mapping[str, Any]) -> None:
    for start, name, flow in secret_flows(loaded).given:
        if start == root and name in values:
            owner = f"inputs.{name}" if root == "inputs" else name
            masker.add_found(flow.secrets_in(owner, values[name]), None if flow.secrecy is Secrecy.DECLARED else name)


def holds_own_secret(masker: Masker, name: str, value: Any) -> bool:
    """Whether an input holds a secret that no later attempt can know unless it is given the input again."""
    labels = labels_in([to_bytes(as_text(masker.mask(value)))])
    return any(f"{label}.".startswith(f"inputs.{name}.") for label in labels)


def add_declared_secrets(masker: Masker, scope: Scope, owner: str = "") -> None:
    """Those in the file's own `env` sections, as far as they are known before any node runs."""
    loaded, render = scope.file.loaded, scope.renderer()
    listed = loaded.graph.secrets
    masker.add_variables(scope.env, listed, f"{owner}env.")
    for node in loaded.graph.named.values():
        for name, source in node.spec.env.items():
            if all(read[0] in ("inputs", "env") for read in loaded.templates.reads(source)):
                with suppress(TemplateError):
                    masker.add_variables({name: render.text(source, name)}, listed, f"{node.id}.")
    for writer, value, flow in [] if owner else secret_flows(loaded).written:
        masker.add_found(flow.secrets_in(f"{writer}.written", value))

"""Checks a YAML document against a model, and words each fault for the person who wrote the file."""

from collections.abc import Mapping
from dataclasses import field
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from sandrun.light_dataclasses import light_dataclass
from sandrun.workflow.document import Document
from sandrun.workflow.fields import NO_RETRIES, YamlModel
from sandrun.workflow.input_keys import InputKeys

Model = TypeVar("Model", bound=YamlModel)

_WANTED = {
    "string_type": "text; quote a value that starts with [ or {, or that holds `: `",
    "dict_type": "a mapping",
    "model_type": "a mapping",
    "list_type": "a list, such as [a, b]",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "float_parsing": "a number",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "too_short": "at least one entry",
}


@light_dataclass
class ValidationContext:
    document: Document
    kinds: Mapping[str, Any] = field(default_factory=dict)
    input_keys: InputKeys | None = None
    """None in a file that has no inputs."""


def validate_shape(model: type[Model], context: ValidationContext) -> Model:
    """Raises WorkflowError if the model cannot be built. Lesser problems gather in the document."""
    document = context.document
    try:
        return model.model_validate(document.root, context=context)
    except ValidationError as invalid:
        for error in invalid.errors(include_url=False):
            # A key without a value has been reported as that.
            if error["input"] is not None or error["type"] == "no_kind" or not document.problems:
                document.report(error["loc"], _explain(error))
        raise document.refusal() from None


def _explain(error: ErrorDetails) -> str:
    keys = [step for step in error["loc"] if isinstance(step, str) and not step.startswith(("<", "["))]
    key = keys[-1] if keys else "workflow"
    match error["type"]:
        case "missing":
            return f"`{key}` is missing; add it"
        case "literal_error" if key == "on_error":
            if "retr" in str(error["input"]):
                return f"`on_error`: {NO_RETRIES}"
            return "`on_error` takes stop, continue, {fallback: VALUE} or {branch: NODES, then: recover or stop}"
        case kind if kind in _WANTED:
            return f"`{key}` takes {_WANTED[kind]}"
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"`{key}`: {reason}"

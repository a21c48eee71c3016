"""The JSON Schema of a workflow file, made from its models and their docstrings."""

import ast
import inspect
import json
from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from sandrun.workflow.fields import YamlModel
from sandrun.workflow.models import A_CHECK, ANY_KIND, BaseNode, Workflow


def editor_schema(kinds_by_key: Mapping[str, type[BaseNode]]) -> dict[str, Any]:
    kinds = list(dict.fromkeys(kinds_by_key.values()))
    models: list[type[YamlModel]] = [Workflow, *kinds]
    references, whole = models_json_schema([(each, "validation") for each in models], schema_generator=_Generator)
    for kind in kinds:
        own_keys = [key for key, each in kinds_by_key.items() if each is kind]
        if len(own_keys) > 1:
            whole["$defs"][kind.__name__]["oneOf"] = [{"required": [key]} for key in own_keys]
    any_node = {"anyOf": [references[kind, "validation"] for kind in kinds]}
    command = whole["$defs"]["RunNode"]
    keys = {key: command["properties"][key] for key in ("run", "timeout", "env")}
    a_check = {"anyOf": [*keys["run"]["anyOf"], {**command, "title": "Check", "properties": keys}]}

    def filled_in(part: dict[str, Any]) -> dict[str, Any]:
        for placeholder, schema in ((ANY_KIND, any_node), (A_CHECK, a_check)):
            if part.get("anyOf") == placeholder["anyOf"]:
                return part | schema
        return part

    parts = json.loads(json.dumps(whole["$defs"]), object_hook=filled_in)
    top = parts.pop("Workflow")
    return {"$schema": "http://json-schema.org/draft-07/schema#", "$defs": parts, **top, "title": "sandrun workflow"}


@cache
def _docstrings(model: type) -> dict[str, str]:
    """Returns the docstring of each key. Pydantic's own option for this would have every run parse the source."""
    (definition,) = ast.parse(inspect.getsource(model)).body
    found = {}
    for statement, following in pairwise(getattr(definition, "body", [])):
        match statement, following:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = text
    return found


class _Generator(GenerateJsonSchema):
    """Lets text keys take numbers and booleans, as an editor parses them so, while sandrun keeps their spelling."""

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        return {"type": ["string", "number", "boolean"]}

    def nullable_schema(self, schema: Any) -> JsonSchemaValue:
        """Leaves null out of an optional key's type, as None only stands for a key that is not written."""
        return self.generate_inner(schema["schema"])

    def tagged_union_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": [self.generate_inner(choice) for choice in schema["choices"].values()]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        model: type[YamlModel] = schema["cls"]
        result = super().model_schema(schema)
        result.pop("description", None)
        descriptions: dict[str, str] = {}
        for owner in reversed(model.__mro__):
            if issubclass(owner, YamlModel):
                descriptions |= _docstrings(owner)
        for name, field in model.model_fields.items():
            described = result["properties"][field.alias or name]
            described["description"] = descriptions[name]
            if described.get("default") is None:
                described.pop("default", None)
            if "$ref" in described:  # Draft 7 passes over whatever is beside a reference.
                described["anyOf"] = [{"$ref": described.pop("$ref")}]
        return {**result, "patternProperties": {"^x-": {}}, "additionalProperties": False}

"""How YAML becomes models: their base class, the kinds of value that their keys take, and the words for each fault.

`validate_shape` is the way in. It gives every validator a `ValidationContext`, through which one can report a problem
and read on, so that the user sees all of them at once.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails, core_schema

from sandrun.durations import parse_duration, parse_time_limit
from sandrun.errors import TemplateError
from sandrun.text import as_text, suggest
from sandrun.workflow.document import Document, Unquoted, YamlMapping, as_data
from sandrun.workflow.templates import Renderer, Templates, is_template

_RETRY_KEY = r"(?i)(^|[_-]|max|num|auto)(retry|retries|tries|backoff)|^attempts$"
SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "none": False}
NO_RETRIES = "sandrun never retries a node; run the workflow under the outer harness, `sandrun retry FILE`"
_WANTED_BY_ERROR_TYPE = {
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


class YamlModel(BaseModel):
    """A mapping with fixed keys. It reports wrong keys and reads on, so that all of them show at once."""

    model_config = ConfigDict(defer_build=True)
    kept_null: ClassVar[tuple[str, ...]] = ("value", "fallback", "default", "output", "json")
    """The keys that may be written without a value."""

    @classmethod
    def keys(cls) -> list[str]:
        return list(dict.fromkeys(field.alias or name for name, field in cls.model_fields.items()))

    @classmethod
    def explain_unknown(cls, key: str, kinds: Mapping[str, Any]) -> str:
        return f"unknown key `{key}`; {suggest(key, cls.keys())}"

    @model_validator(mode="before")
    @classmethod
    def _report_wrong_keys(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, YamlMapping) or info.context is None:
            return given
        keys = cls.keys()
        document = info.context.document
        for key, value in given.items():
            if key in keys:
                if value is None and key not in cls.kept_null:
                    document.report_at(given.positions[key], f"`{key}` has no value; give it one or remove it")
            elif key in given.cut_off:
                document.report_at(given.positions[key], given.cut_off[key])
            elif re.search(_RETRY_KEY, key):
                document.report_at(given.positions[key], f"`{key}` is not a key: {NO_RETRIES}")
            elif not key.startswith("x-"):
                document.report_at(given.positions[key], cls.explain_unknown(key, info.context.kinds))
        return given


Model = TypeVar("Model", bound=YamlModel)


class InputKeys:
    """Fills in the keys that shape a run, such as `agent` and `repeat.max`, from templates that read inputs."""

    def __init__(self, declared: list[str], known: Mapping[str, Any]) -> None:
        self._declared = declared
        self._known = known
        self._templates = Templates(declared)
        self.read: set[str] = set()
        """The inputs that such keys have read so far."""

    def fill(self, source: str) -> str | None:
        """Renders a key's template, or returns None if it reads an input that is not known yet. Raises ValueError."""
        names = set()
        for root, *keys in self._templates.reads(source):
            if root != "inputs" or not keys:
                raise ValueError("it is settled before any node runs, so it can read only `inputs.NAME`")
            name = keys[0]
            if name not in self._declared:
                raise ValueError(f"there is no input `{name}`; {suggest(name, self._declared)}")
            names.add(name)
        self.read |= names
        if not names <= self._known.keys():
            return None
        try:
            value = Renderer(self._templates, {"inputs": self._known}).value(source, source)
        except TemplateError as error:
            raise ValueError(error.info.message) from None
        return as_text(value).strip()


@dataclass(eq=False, repr=False)
class ValidationContext:
    """What every validator may use while one file is read."""

    document: Document
    kinds: Mapping[str, Any] = field(default_factory=dict)
    """The classes of node, each under the keys that make a node of that kind."""
    input_keys: InputKeys | None = None
    """A file that cannot have inputs, such as settings, has none."""


def validate_shape(model: type[Model], context: ValidationContext) -> Model:
    """Builds the model from the document, or raises WorkflowError. Lesser problems gather in the document."""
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
        case kind if kind in _WANTED_BY_ERROR_TYPE:
            return f"`{key}` takes {_WANTED_BY_ERROR_TYPE[kind]}"
    return f"`{key}`: {_in_our_words(error)}"


def _in_our_words(error: ErrorDetails) -> str:
    return error["msg"].removeprefix("Value error, ").replace("Input should", "it should")


class OnDemand:
    """Has Pydantic build a type's validator once, when a file uses it, and not anew for each key that has the type."""

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        adapter: TypeAdapter[Any] = TypeAdapter(self._annotation)
        adapter.rebuild()
        return adapter

    def __get_pydantic_core_schema__(self, *_: Any) -> core_schema.CoreSchema:
        return core_schema.with_info_plain_validator_function(self._validate)

    def __get_pydantic_json_schema__(self, _: Any, handler: Any) -> Any:
        return handler.generate_json_schema.generate_inner(self._adapter.core_schema)

    def _validate(self, given: Any, info: ValidationInfo) -> Any:
        return self._adapter.validate_python(given, context=info.context)


class AlsoWritten:
    """Tells the editor schema of a shorthand that a validator expands."""

    def __init__(self, **schema: Any) -> None:
        self._schema = schema

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> dict[str, Any]:
        return {"anyOf": [handler(core_schema), self._schema]}


ALSO_TEXT = AlsoWritten(type="string")
_AS_DURATION = WithJsonSchema(
    {"type": ["string", "number"], "minimum": 0, "pattern": r"^\s*([Nn]one|[\d.]+|([\d.]+ *([Mm]?[Ss]|[MmHhDd]) *)+)$"}
)


def _duration(parse: Callable[[str], float]) -> PlainValidator:
    def validate(value: Any) -> float:
        if not isinstance(value, str):
            raise ValueError("expected a duration, such as 90s or 10m")
        return parse(value)

    return PlainValidator(validate)


def _matching(pattern: str, rule: str) -> AfterValidator:
    def validate(name: str) -> str:
        if not re.fullmatch(pattern, name, re.ASCII):
            raise ValueError(f"`{name}` is not a valid name; {rule}")
        return name

    return AfterValidator(validate)


def one_or_more(value: Any) -> Any:
    if isinstance(value, str):
        return [value]
    return value


def _condition(value: Any) -> Any:
    if not isinstance(value, Unquoted):
        return value
    return {"yes": "true", "no": "false"}.get(value.lower(), value)


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it must not be blank")
    return text


def expand_shorthand(key: str) -> BeforeValidator:
    """Lets a scalar stand for a mapping that has it under `key`."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


def from_inputs(placeholder: str | None = "1") -> WrapValidator:
    """Lets a key read inputs. Until they are known it takes `placeholder`, or with None keeps its template."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        if not (isinstance(value, str) and is_template(value)):
            return handler(value)
        input_keys = getattr(info.context, "input_keys", None)
        if input_keys is None:
            raise ValueError("only a workflow has inputs to read; write the value itself")
        filled = input_keys.fill(value)
        if filled is None:
            return handler(placeholder or value)
        try:
            if is_template(filled):
                raise ValueError(f"{value} gives a template, not a value")
            return handler(filled)
        except ValidationError as invalid:
            reason = _in_our_words(invalid.errors()[0]).partition(", unable")[0]
            raise ValueError(f"{value} gives {filled[:200]!r}; {reason}") from None

    return WrapValidator(validate)


ALSO_TEMPLATE = AlsoWritten(type="string", pattern=r"\{[{%]")
Text = Annotated[str, AfterValidator(_not_blank)]
_Texts = Annotated[list[Text], BeforeValidator(one_or_more), ALSO_TEXT]
Texts = Annotated[_Texts, OnDemand(_Texts)]
Condition = Annotated[Text, BeforeValidator(_condition)]
Data = Annotated[Any, BeforeValidator(as_data)]
_Count = Annotated[int, Field(ge=1), from_inputs(), ALSO_TEMPLATE]
Count = Annotated[_Count, OnDemand(_Count)]
_Duration = Annotated[float, _duration(parse_duration), _AS_DURATION, from_inputs(), ALSO_TEMPLATE]
Duration = Annotated[_Duration, OnDemand(_Duration)]
_TimeLimit = Annotated[float, _duration(parse_time_limit), _AS_DURATION, from_inputs(), ALSO_TEMPLATE]
TimeLimit = Annotated[_TimeLimit, OnDemand(_TimeLimit)]
NAME_PATTERN = r"[A-Za-z_][\w-]{0,63}"
NAME_RULE = "start with a letter; use up to 64 letters, digits, _ and -"
Name = Annotated[str, _matching(NAME_PATTERN, NAME_RULE)]
VariableName = Annotated[str, _matching(r"[^=\s\0]+", "a variable's name holds no space and no =")]
HeaderName = Annotated[str, _matching(r"[\w!#$%&'*+.^`|~-]+", "a header's name holds no space and no colon")]
_TextOrNull = Annotated[str, BeforeValidator(lambda value: "" if value is None else value), AlsoWritten(type="null")]
_Variables = dict[VariableName, _TextOrNull]
Variables = Annotated[_Variables, OnDemand(_Variables)]

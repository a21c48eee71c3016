"""A test file as it is written."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from sandrun.errors import Failure, FaultKind
from sandrun.events import NodeStatus, Strategy
from sandrun.text import suggest
from sandrun.workflow.document import as_data
from sandrun.workflow.fields import Text, Texts, Variables, YamlModel, expand_shorthand

ERROR_TYPES = {each.__name__: each for each in Failure.__subclasses__() if each.__module__ == Failure.__module__}
_KINDS: tuple[str, ...] = get_args(FaultKind)


def _known_type(name: str) -> str:
    if name not in ERROR_TYPES:
        raise ValueError(f"`{name}` is no type of error; {suggest(name, ERROR_TYPES)}")
    return name


def _kind_or_type(value: Any) -> Any:
    """`error: rate_limit` and `error: OutputError`."""
    if not isinstance(value, str):
        return value
    if value not in (known := [*_KINDS, *ERROR_TYPES]):
        raise ValueError(f"it is no kind of failure or type of error; {suggest(value, known)} For text, use `message`")
    return {"kind" if value in _KINDS else "type": value}


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it is no regular expression: {error}") from None
    return pattern


_ErrorType = Annotated[str, AfterValidator(_known_type)]
_NotNegative = Annotated[int, Field(ge=0)]
Files = dict[Text, Annotated[str | None, BeforeValidator(lambda text: None if as_data(text) is None else text)]]
"""By name, the text; null deletes the file."""


class StubError(YamlModel):
    kind: FaultKind | None = None
    type: _ErrorType | None = None
    """By default that of the node's kind."""
    message: Text | None = None


class StubUsage(YamlModel):
    tokens: _NotNegative = 0
    usd: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None


class Stub(YamlModel):
    """What one call gives."""

    output: Any = None
    """As it was spelled: an agent's `1.10` is text, and a server's is a number."""
    messages: list[str] = Field(default_factory=list)
    """What an agent says before its `output`."""
    stdout: str | None = None
    stderr: str | None = None
    exit_code: Annotated[int, Field(ge=-255, le=255)] | None = None
    error: Annotated[StubError | None, BeforeValidator(_kind_or_type)] = None
    files: Files = Field(default_factory=dict)
    usage: StubUsage | None = None
    choice: Text | None = None
    message: str | None = None
    unfinished: bool = False
    """A question stays open, and any other node runs until it is cancelled."""

    @property
    def has_output(self) -> bool:
        return "output" in self.model_fields_set

    @model_validator(mode="after")
    def _has_one_ending(self) -> Self:
        fails = self.error is not None or bool(self.exit_code)
        if (self.has_output or self.choice is not None) + fails + self.unfinished > 1:
            raise ValueError("a stub succeeds, fails or is `unfinished`; what a failing node prints goes in `stdout`")
        return self


_Stub = Annotated[Stub, expand_shorthand("output")]
Stubs = Annotated[
    Annotated[_Stub, Tag("<one>")] | Annotated[list[_Stub], Field(min_length=1), Tag("<list>")],
    Discriminator(lambda value: "<list>" if isinstance(value, list) else "<one>"),
]


class Matcher(YamlModel):
    equals: Any = None
    contains: Texts = Field(default_factory=list)
    not_contains: Texts = Field(default_factory=list)
    matches: Annotated[Text, AfterValidator(_compiles)] | None = None

    @model_validator(mode="after")
    def _checks_something(self) -> Self:
        if not ("equals" in self.model_fields_set or self.contains or self.not_contains or self.matches):
            raise ValueError(f"give one of {', '.join(self.keys())}")
        return self


def _text_matcher(value: Any) -> Any:
    return value if isinstance(value, dict) else {"equals": value}


def _data_matcher(value: Any) -> Any:
    is_matcher = isinstance(value, dict) and value and set(value) <= set(Matcher.keys())
    return value if is_matcher else {"equals": value}


_TextMatcher = Annotated[Matcher, BeforeValidator(_text_matcher)]
_DataMatcher = Annotated[Matcher | None, BeforeValidator(_data_matcher)]


class ExpectedError(YamlModel):
    kind: FaultKind | None = None
    type: _ErrorType | None = None
    node: Text | None = None
    message: _TextMatcher | None = None


_ExpectedError = Annotated[ExpectedError | None, BeforeValidator(_kind_or_type)]


class ExpectedNode(YamlModel):
    status: NodeStatus | None = None
    handled: Strategy | None = None
    output: _DataMatcher = None
    error: _ExpectedError = None
    agent: Text | None = None
    calls: _NotNegative | None = None
    """Over all its rounds, items and agents."""


class Expected(YamlModel):
    status: Literal["succeeded", "failed", "waiting"] | None = None
    """By default `failed` if there is an `error`, and else `succeeded`."""
    output: _DataMatcher = None
    error: _ExpectedError = None
    nodes: dict[str, Annotated[ExpectedNode, expand_shorthand("status")]] = Field(default_factory=dict)
    prompts: dict[str, _TextMatcher] = Field(default_factory=dict)


class Case(YamlModel):
    inputs: dict[str, Any] = Field(default_factory=dict)
    env: Variables = Field(default_factory=dict)
    files: Files = Field(default_factory=dict)
    """Committed in the scratch repository before the run."""
    agent: Text | None = None
    """As --agent."""
    keep_going: bool = False
    last_attempt: bool = False
    stubs: dict[str, Stubs] = Field(default_factory=dict)
    real: Texts = Field(default_factory=list)
    expect: Expected = Field(default_factory=Expected)


class CaseFile(YamlModel):
    cases: Annotated[dict[Text, Case], Field(min_length=1)]

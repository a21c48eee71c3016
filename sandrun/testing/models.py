"""What a test file may say: its cases, their stubs and expectations, and the names by which they refer to nodes.

The name `test` covers all executions of that node, `test[0]` those of one item, and `test[0]#2` one round of that item.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from sandrun.errors import Failure, FaultKind
from sandrun.events import NodeStatus, Strategy
from sandrun.execution_id import ExecutionId
from sandrun.text import suggest
from sandrun.workflow.document import as_data
from sandrun.workflow.fields import Text, Texts, Variables, YamlModel, expand_shorthand
from sandrun.workflow.graph import GraphNode

ERROR_TYPES = {each.__name__: each for each in Failure.__subclasses__() if each.__module__ == Failure.__module__}
_KINDS: tuple[str, ...] = get_args(FaultKind)


def _known_type(name: str) -> str:
    if name not in ERROR_TYPES:
        raise ValueError(f"`{name}` is no type of error; {suggest(name, ERROR_TYPES)}")
    return name


def _kind_or_type(value: Any) -> Any:
    """Expands the shorthands `error: rate_limit` and `error: OutputError`."""
    if not isinstance(value, str):
        return value
    if value in _KINDS:
        return {"kind": value}
    if value in ERROR_TYPES:
        return {"type": value}
    hint = suggest(value, [*_KINDS, *ERROR_TYPES])
    raise ValueError(f"it is no kind of failure or type of error; {hint} For text, use `message`")


def _text_or_null(written: Any) -> Any:
    if as_data(written) is None:
        return None
    return written


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it is no regular expression: {error}") from None
    return pattern


_ErrorType = Annotated[str, AfterValidator(_known_type)]
_NotNegative = Annotated[int, Field(ge=0)]
Files = dict[Text, Annotated[str | None, BeforeValidator(_text_or_null)]]
"""The text of each file, by name. Null deletes the file."""


class StubError(YamlModel):
    kind: FaultKind | None = None
    type: _ErrorType | None = None
    """The default is the usual error of the node's kind."""
    message: Text | None = None


class StubUsage(YamlModel):
    tokens: _NotNegative = 0
    usd: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None


class Stub(YamlModel):
    """The made-up result of one call."""

    output: Any = None
    """This keeps its spelling from the file, as `1.10` is text from an agent, but a number from a server."""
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
        succeeds = self.has_output or self.choice is not None
        if [succeeds, fails, self.unfinished].count(True) > 1:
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
    """Takes a bare text to mean `equals`."""
    if isinstance(value, dict):
        return value
    return {"equals": value}


def _data_matcher(value: Any) -> Any:
    """Takes any value to mean `equals`, except a mapping that has only a matcher's keys."""
    if isinstance(value, dict) and value and set(value) <= set(Matcher.keys()):
        return value
    return {"equals": value}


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
    """The number of calls, over all the node's rounds, items and agents."""


class Expected(YamlModel):
    status: Literal["succeeded", "failed", "waiting"] | None = None
    """The default is `failed` if there is an `error`, and otherwise `succeeded`."""
    output: _DataMatcher = None
    error: _ExpectedError = None
    nodes: dict[str, Annotated[ExpectedNode, expand_shorthand("status")]] = Field(default_factory=dict)
    prompts: dict[str, _TextMatcher] = Field(default_factory=dict)


class Case(YamlModel):
    inputs: dict[str, Any] = Field(default_factory=dict)
    env: Variables = Field(default_factory=dict)
    files: Files = Field(default_factory=dict)
    """These are committed in the scratch repository before the run."""
    agent: Text | None = None
    """This does what `--agent` does."""
    keep_going: bool = False
    last_attempt: bool = False
    stubs: dict[str, Stubs] = Field(default_factory=dict)
    real: Texts = Field(default_factory=list)
    expect: Expected = Field(default_factory=Expected)


class CaseFile(YamlModel):
    cases: Annotated[dict[Text, Case], Field(min_length=1)]


class _Suffix(NamedTuple):
    """How a name picks one item or round."""

    example: str
    pattern: str


_ITEM = _Suffix("[0]", r"\[(0|[1-9]\d*)\]")
_KEY = _Suffix("[KEY]", r"\[[^\[\]]+\]")  # Under `once_per`, an item goes by its key.
_ROUND = _Suffix("#1", r"#[1-9]\d*")


def name_of_call(name: str, nodes: Mapping[str, GraphNode]) -> str:
    """Returns the name of the call that `name` stands for, which is usually `name` itself.

    A node that has only a `check` makes no other call, so there `test#2` stands for `test.check#2`.
    """
    node = nodes[ExecutionId.parse(name).node]
    if node.spec.kind == "check" and node.check:
        return node.check.id + name.removeprefix(node.id)
    return name


def name_problem(name: str, nodes: Mapping[str, GraphNode]) -> str | None:
    """Says why a name could never cover an execution, if that is so."""
    node_id = ExecutionId.parse(name).node
    if node_id not in nodes:
        in_a_group = (each.id for each in nodes.values() if each.name == node_id)
        return f"there is no node `{node_id}`; {suggest(next(in_a_group, node_id), nodes)}"
    examples = [node_id]
    patterns = [re.escape(node_id)]
    for suffix in _suffixes_of(nodes[node_id]):
        examples.append(examples[-1] + suffix.example)
        patterns.append(patterns[-1] + suffix.pattern)
    if any(re.fullmatch(pattern, name) for pattern in patterns):
        return None
    choices = " or ".join(f"`{example}`" for example in examples)
    return f"`{name}` names no item or round of `{node_id}`; write it like {choices}"


def _suffixes_of(node: GraphNode) -> Iterator[_Suffix]:
    """Yields a suffix for each loop around a node, outermost first. An error branch is inside items, but not rounds."""
    for each in node.lineage:
        if each is each.graph.root:
            continue
        if each.spec.for_each is not None:
            yield _KEY if each.spec.once_per else _ITEM
        if each.spec.repeat and each.encloses(node):
            yield _ROUND

"""A workflow, a group, and the keys and traits that every kind of node has.

The leaf kinds are in `sandrun/nodes`. Each key's docstring is what an editor shows for it.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError, core_schema

from sandrun.errors import ErrorInfo, Failure, FaultKind
from sandrun.events import Section, Strategy
from sandrun.text import nearest, suggest
from sandrun.workflow.fields import (
    ALSO_TEXT,
    AlsoWritten,
    Condition,
    Count,
    Data,
    Name,
    OnDemand,
    Text,
    Texts,
    TimeLimit,
    Variables,
    YamlModel,
    one_or_more,
)
from sandrun.workflow.options import (
    Defaults,
    Expect,
    Input,
    Overrides,
    Protect,
    Repeat,
    SandboxKey,
    Settings,
    WorktreeKey,
)

ANY_KIND = {"anyOf": ["<kinds>"]}
"""Stands for a node in the editor schema, until the kinds are filled in."""
A_CHECK = {"anyOf": ["<check>"]}
"""Stands for a `check` in the same way."""


class _OfItsKind:
    """Validates a node with the class of its kind. Pydantic then builds only the classes that a file uses."""

    def __get_pydantic_core_schema__(self, *_: Any) -> core_schema.CoreSchema:
        return core_schema.with_info_plain_validator_function(self._validate)

    def __get_pydantic_json_schema__(self, *_: Any) -> dict[str, Any]:
        return dict(ANY_KIND)

    def _validate(self, given: Any, info: ValidationInfo) -> Any:
        assert info.context
        kinds = info.context.kinds
        if isinstance(given, dict) and (key := _key_of_kind(list(given), kinds)):
            return kinds[key].model_validate(given, context=info.context)
        message = "a node is a mapping with one of the keys {keys}"
        if isinstance(given, str) and ":\u00a0" in given:
            message += "; replace the no-break space after its colon with an ordinary one"
        raise PydanticCustomError("no_kind", message, {"keys": ", ".join(kinds)})


def _key_of_kind(keys: list[str], kinds: Mapping[str, Any]) -> str | None:
    """Returns the one of a node's keys that says which kind it is."""
    own_keys = [key for key in keys if key not in BaseNode.keys()]  # noqa: SIM118
    for key in own_keys:
        if key in kinds:
            return key
    # A misspelt kind is read as that kind, so that it gets its "did you mean".
    for key in own_keys:
        if meant := nearest(key, kinds):
            return meant
    # Any node may have a `check`, so that makes its kind only if nothing else does.
    if "check" in keys:
        return "check"
    return None


class _AsCommand:
    """Validates a `check` as the command that it is, with the class that the kind of that name has for it."""

    def __get_pydantic_core_schema__(self, *_: Any) -> core_schema.CoreSchema:
        return core_schema.with_info_plain_validator_function(self._validate)

    def __get_pydantic_json_schema__(self, *_: Any) -> dict[str, Any]:
        return dict(A_CHECK)

    def _validate(self, given: Any, info: ValidationInfo) -> Any:
        assert info.context
        if given == [] or (isinstance(given, str) and not given.strip()):
            raise ValueError("give a command, or remove the key")
        written = given if isinstance(given, dict) else {"run": given}
        return info.context.kinds["check"].command.model_validate(written, context=info.context)


Check = Annotated["BaseNode", _AsCommand()]
AnyNode = Annotated["BaseNode", _OfItsKind()]
Nodes = Annotated[dict[Name, AnyNode], Field(min_length=1)]


_KINDS: tuple[str, ...] = get_args(FaultKind)


def _known_failure(name: str) -> str:
    known = [*_KINDS, *(each.__name__ for each in Failure.__subclasses__() if each.catchable)]
    if name not in known:
        raise ValueError(f"`{name}` is no kind of failure or type of error that can be handled; {suggest(name, known)}")
    return name


Failures = Annotated[
    list[Annotated[str, AfterValidator(_known_failure)]], BeforeValidator(one_or_more), Field(min_length=1), ALSO_TEXT
]


class Rescue(YamlModel):
    """`on_error` as a mapping."""

    continue_: bool = Field(False, alias="continue")
    """The run goes on, and the node has no output."""
    fallback: Data = None
    """The value that becomes the node's output."""
    branch: Nodes | None = None
    """Nodes that run after the failure, and can read it."""
    then: Literal["recover", "stop"] | None = None
    """After the branch: go on with its output, or fail with the first error."""
    after: Count = 1
    """The failure at which this applies. Earlier ones fail the run, for a harness to retry."""
    only: Failures | None = None
    """The kinds of failure and types of error that this applies to."""
    except_: Failures | None = Field(None, alias="except")
    """The kinds of failure and types of error that this does not apply to."""

    def applies_to(self, error: ErrorInfo) -> bool:
        names = {error.kind, error.type}
        return names.isdisjoint(self.except_ or ()) and (self.only is None or not names.isdisjoint(self.only))

    @model_validator(mode="after")
    def _is_one_strategy(self) -> Self:
        strategies = [self.continue_, "fallback" in self.model_fields_set, self.branch is not None]
        if strategies.count(True) != 1:
            raise ValueError("give one of `continue: true`, `fallback` and `branch`")
        if self.branch and not self.then:
            raise ValueError("a branch needs `then: recover` (go on with its output) or `then: stop` (fail after it)")
        if self.then and not self.branch:
            raise ValueError("`then` goes with `branch`, not with `fallback` or `continue`")
        return self


_OnError = Annotated[
    Annotated[Literal["stop", "continue"], Tag("<word>")] | Annotated[Rescue, Tag("<mapping>")],
    Discriminator(lambda value: "<mapping>" if isinstance(value, dict | Rescue) else "<word>"),
]
OnError = Annotated[_OnError, OnDemand(_OnError)]


class BaseNode(YamlModel):
    """A node as it is written. The engine asks for its traits, and never for its class."""

    kind: ClassVar[str]
    """Its name in records and messages."""
    default_timeout: ClassVar[float | None] = None
    """A kind that takes no time of its own has none, and needs no slot of `max_parallel`."""
    starts_program: ClassVar[bool] = False
    calls_agent: ClassVar[bool] = False
    output_form: ClassVar[Literal["prose", "text", "data"]] = "prose"
    """Where `output_schema` finds the JSON: anywhere in it, in the whole of it, or in a template's value."""

    description: str | None = None
    """Shown by --dry-run."""
    needs: Texts | None = None
    """The siblings to wait for; by default the node above. `[]` starts at once."""
    when: Condition | None = None
    """A condition. If it is false, the node is skipped."""
    for_each: Data = None
    """A list, or an expression that gives one. The node runs once an `item`."""
    item_label: Text | None = Field(None, alias="label")
    """A template that names each item. By default it is the item's value, or its `title`, `name` or `id`."""
    once_per: Text | None = None
    """An expression that gives each item a key. An item that is done or parked is not taken again by any run."""
    max_parallel: Count | None = None
    """Items at once."""
    on_error: OnError = "stop"
    """What happens if it fails."""
    worktree: WorktreeKey = None
    """Runs it in a git worktree of its own, and commits its work."""
    sandbox: SandboxKey = None
    """Runs its commands and agents in a sandbox. `false` steps out of one."""
    repeat: Annotated[Repeat, OnDemand(Repeat)] | None = None
    """Runs it in rounds."""
    timeout: TimeLimit | None = None
    """For one execution: 1h, 10s for `http`, none for a group."""
    cwd: Text | None = None
    """The folder to run in."""
    env: Variables = Field(default={})
    """Variables, which may hold templates."""
    output_schema: Data = None
    """A JSON Schema, or its file. The output becomes parsed, checked data."""
    expect: Annotated[Expect, OnDemand(Expect)] | None = None
    """Proof of work."""
    check: Check | None = None
    """A command that must pass on the files that it leaves: as `run` is written, or `run`, `timeout` and `env`."""
    protect: Protect | None = None
    """Globs of files that its agents must not change or delete. `true` is the usual tests; `false` lets them change."""
    always_run: bool = False
    """Runs in every attempt, and is never reused."""
    idempotent: bool | None = None
    """With false, a resume will not repeat it once it may have acted. With true, it will if the files have changed."""

    @field_validator("item_label")
    @classmethod
    def _has_items(cls, label: str | None, info: ValidationInfo) -> str | None:
        if info.data.get("for_each", True) is None:
            raise ValueError("it names the items of a `for_each`, and this node has none; use `description`")
        return label

    @property
    def may_edit(self) -> bool:
        """Whether it starts a program that can change files."""
        return self.starts_program

    @property
    def is_editing_agent(self) -> bool:
        return self.calls_agent and self.may_edit

    @property
    def asks_for_signal(self) -> bool:
        """Whether its author has told an agent to give the completion signal."""
        return False

    @property
    def is_safe_to_repeat(self) -> bool:
        """The default of `idempotent`."""
        return True

    @property
    def script(self) -> str | None:
        """A command's text, in which a resume looks for variables and for signs that it publishes."""
        return None

    @property
    def provider(self) -> str | None:
        return None

    @property
    def label(self) -> str:
        """What `graph` calls it."""
        return self.kind

    def templates(self) -> dict[str, Any]:
        """Returns the values of its own kind that may hold templates, by key."""
        return {}

    def output_templates(self) -> list[Any]:
        """Returns the YAML that its output is rendered from, if there is any."""
        return []

    def apply_defaults(self, defaults: Defaults, flags: Overrides) -> list[Self]:
        """Fills in its kind's own settings. Returns the backups that may take over if it fails."""
        return []

    def read_files(self, read: Callable[[str, str], str | None]) -> None:
        """Reads the files that it names. `read` takes a key and a file, and gives the text or reports the problem."""

    @property
    def rescue(self) -> Rescue | None:
        if isinstance(self.on_error, Rescue):
            return self.on_error
        return None

    @property
    def strategy(self) -> Strategy | None:
        """What lets the run go on after this node fails."""
        if self.on_error == "continue":
            return "continue"
        if self.rescue is None:
            return None
        if self.rescue.continue_:
            return "continue"
        if self.rescue.branch is None:
            return "fallback"
        if self.rescue.then == "recover":
            return "branch"
        return None

    def blocks(self) -> dict[Section, dict[str, "BaseNode"]]:
        """Returns the nodes directly inside this one."""
        if self.rescue and self.rescue.branch:
            return {"branch": self.rescue.branch}
        return {}

    @classmethod
    def explain_unknown(cls, key: str, kinds: Mapping[str, Any]) -> str:
        if key in kinds:
            return f"a node has one kind, so `{key}` needs a node of its own"
        owners = [kind.kind for kind in dict.fromkeys(kinds.values()) if key in kind.keys()]  # noqa: SIM118
        if owners:
            return f"`{key}` is a key of {' and '.join(owners)} nodes, not of {cls.kind} nodes"
        return super().explain_unknown(key, kinds)


class Block(YamlModel):
    """What a group and the workflow itself have in common."""

    nodes: Nodes
    """The nodes, by id. Each follows the one above it, unless it has `needs`."""
    output: Data = None
    """By default that of the last node that was not skipped."""
    finally_: dict[Name, AnyNode] = Field(default={}, alias="finally")
    """Nodes that run however the rest ended."""

    @property
    def has_output(self) -> bool:
        return "output" in self.model_fields_set


class GroupNode(BaseNode, Block):
    kind = "group"

    def output_templates(self) -> list[Any]:
        return [self.output] if self.has_output else []

    def blocks(self) -> dict[Section, dict[str, "BaseNode"]]:
        return {"nodes": self.nodes, "finally": self.finally_, **super().blocks()}


class UsesNode(BaseNode):
    kind = "uses"

    uses: Text
    """Runs this workflow file as a group. The path is relative to the file that names it."""
    with_: dict[Name, Any] = Field(default={}, alias="with")
    """That file's inputs, which may hold templates."""

    @property
    def label(self) -> str:
        return f"uses {self.uses}"

    def templates(self) -> dict[str, Any]:
        return {"with": self.with_}


_InputKey = Annotated[
    Input, OnDemand(Input), BeforeValidator(lambda value: {} if value is None else value), AlsoWritten(type="null")
]


class Workflow(Settings, Block):
    name: Text | None = None
    """By default the file's name."""
    description: str | None = None
    """Shown by --dry-run."""
    inputs: dict[Name, _InputKey] = Field(default={})
    """What `-i NAME=VALUE` can set."""
    env: Variables = Field(default={})
    """Variables for every node."""
    timeout: TimeLimit | None = None
    """For the nodes of one attempt."""
    max_parallel: Count = 4
    """Agents, commands and requests at once."""
    keep_going: bool = False
    """After a failure, lets the nodes and items that do not depend on it finish."""
    max_attempts: Count = 10
    """Attempts at one run."""
    worktree: WorktreeKey = None
    """Runs all nodes in one git worktree."""
    check: Check | None = None
    """A command that must pass on the files that the nodes leave."""
    protect: Protect | None = None
    """Globs of files that no agent may change or delete. `true` is the usual tests; `false` lets them change."""

    def as_group(self) -> GroupNode:
        """Returns the workflow as the group around all of its nodes."""
        shared = self.model_fields_set & GroupNode.model_fields.keys()
        return GroupNode.model_construct(**{name: getattr(self, name) for name in shared})

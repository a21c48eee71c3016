"""A workflow and its kinds of node. Each key's docstring is what an editor shows for it."""

from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from sandrun.errors import ErrorInfo, Failure, FaultKind
from sandrun.events import Section as BlockSection
from sandrun.events import Strategy
from sandrun.text import nearest, suggest
from sandrun.workflow.fields import (
    ALSO_TEXT,
    AlsoWritten,
    Condition,
    Count,
    Data,
    Name,
    Text,
    Texts,
    TimeLimit,
    Variables,
    YamlModel,
    expand_shorthand,
    one_or_more,
)
from sandrun.workflow.options import (
    AgentSettings,
    Budget,
    DeclaredProvider,
    Defaults,
    Expect,
    HttpRequest,
    Input,
    ProviderLimits,
    Repeat,
    SandboxKey,
    SessionSource,
    WorktreeKey,
)

Nodes = Annotated[dict[Name, "Node"], Field(min_length=1)]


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
        if self.continue_ + ("fallback" in self.model_fields_set) + (self.branch is not None) != 1:
            raise ValueError("give one of `continue: true`, `fallback` and `branch`")
        if self.branch and not self.then:
            raise ValueError("a branch needs `then: recover` (go on with its output) or `then: stop` (fail after it)")
        if self.then and not self.branch:
            raise ValueError("`then` goes with `branch`, not with `fallback` or `continue`")
        return self


OnError = Annotated[
    Annotated[Literal["stop", "continue"], Tag("<word>")] | Annotated[Rescue, Tag("<mapping>")],
    Discriminator(lambda value: "<mapping>" if isinstance(value, dict | Rescue) else "<word>"),
]
CommandLine = Annotated[
    Annotated[Text, Tag("<script>")] | Annotated[list[str], Field(min_length=1), Tag("<argv>")],
    Discriminator(lambda value: "<argv>" if isinstance(value, list) else "<script>"),
]


class BaseNode(YamlModel):
    kind: ClassVar[str]

    description: str | None = None
    """Shown by --dry-run."""
    needs: Texts | None = None
    """The siblings to wait for; by default the node above. `[]` starts at once."""
    when: Condition | None = None
    """A condition. If it is false, the node is skipped."""
    for_each: Data = None
    """A list, or an expression that gives one. The node runs once an `item`."""
    max_parallel: Count | None = None
    """Items at once."""
    on_error: OnError = "stop"
    """What happens if it fails."""
    worktree: WorktreeKey = None
    """Runs it in a git worktree of its own, and commits its work."""
    sandbox: SandboxKey = None
    """Runs its commands and agents in a sandbox. `false` steps out of one."""
    repeat: Repeat | None = None
    """Runs it in rounds."""
    timeout: TimeLimit | None = None
    """For one execution: 1h, 10s for `http`, none for a group."""
    cwd: Text | None = None
    """The folder to run in."""
    env: Variables = Field(default_factory=dict)
    """Variables, which may hold templates."""
    output_schema: Data = None
    """A JSON Schema, or its file. The output becomes parsed, checked data."""
    expect: Expect | None = None
    """Proof of work."""
    always_run: bool = False
    """Runs in every attempt, and is never reused."""
    idempotent: bool | None = None
    """With false, a resume will not repeat it once it may have acted."""

    @property
    def may_edit(self) -> bool:
        """Whether it starts a program that can change files."""
        return False

    @property
    def rescue(self) -> Rescue | None:
        return self.on_error if isinstance(self.on_error, Rescue) else None

    @property
    def strategy(self) -> Strategy | None:
        """What lets the run go on after this node fails."""
        if self.rescue is None:
            return "continue" if self.on_error == "continue" else None
        if self.rescue.branch is None:
            return "continue" if self.rescue.continue_ else "fallback"
        return "branch" if self.rescue.then == "recover" else None

    def blocks(self) -> dict[BlockSection, dict[str, "Node"]]:
        """The nodes directly inside this one."""
        return {"branch": self.rescue.branch} if self.rescue and self.rescue.branch else {}

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        if key in KIND_KEYS:
            return f"a node has one kind, so `{key}` needs a node of its own"
        if owners := [kind.kind for kind in dict.fromkeys(KIND_KEYS.values()) if key in kind.keys()]:  # noqa: SIM118
            return f"`{key}` is a key of {' and '.join(owners)} nodes, not of {cls.kind} nodes"
        return super().explain_unknown(key)


class AgentNode(BaseNode, AgentSettings):
    kind = "agent"

    prompt: Text | None = None
    """Calls an agent with this template."""
    prompt_file: Text | None = None
    """Calls an agent with the template in this file, relative to the workflow."""
    on_denied: Literal["fail", "warn"] | None = None
    """What a denied tool does; `fail` by default, and `warn` for `read-only`."""
    args: list[str] = Field(default_factory=list)
    """Added to the CLI's command line."""
    allow: Texts | None = None
    """Commands that it may run, with any arguments, below `permissions: full`."""
    effort: Text | None = None
    """How hard the model reasons, such as low or high."""
    session: SessionSource | None = None
    """Carries on another node's conversation."""
    completion_signal: Texts = Field(default_factory=lambda: ["<promise>COMPLETE</promise>"])
    """The text with which the agent says that all is done."""

    @property
    def may_edit(self) -> bool:
        return self.permissions != "read-only"

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if self.prompt is not None and self.prompt_file is not None:
            raise ValueError("give `prompt` or `prompt_file`, not both")
        return self


class RunNode(BaseNode):
    kind = "run"

    run: CommandLine
    """A bash script, which is never a template; or an argv, whose items are."""
    stdin: str | None = None
    """Text for its standard input."""
    idle_timeout: TimeLimit | None = None
    """How long it may print nothing; no limit by default."""

    @property
    def may_edit(self) -> bool:
        return True


class HttpNode(BaseNode):
    kind = "http"

    http: Annotated[HttpRequest, expand_shorthand("url"), ALSO_TEXT]
    """Sends one request. Any final status but 2xx fails."""


class ValueNode(BaseNode):
    kind = "value"

    value: Data
    """Evaluates a template."""


class FailNode(BaseNode):
    kind = "fail"

    fail: Text
    """Fails with this message; goes with `when`."""


class Block(YamlModel):
    """What a group and the workflow itself have in common."""

    nodes: Nodes
    """The nodes, by id. Each follows the one above it, unless it has `needs`."""
    output: Data = None
    """By default that of the last node that was not skipped."""
    finally_: dict[Name, "Node"] = Field(default_factory=dict, alias="finally")
    """Nodes that run however the rest ended."""

    @property
    def has_output(self) -> bool:
        return "output" in self.model_fields_set


class GroupNode(BaseNode, Block):
    kind = "group"

    def blocks(self) -> dict[BlockSection, dict[str, "Node"]]:
        return {"nodes": self.nodes, "finally": self.finally_, **super().blocks()}


KIND_KEYS: dict[str, type[BaseNode]] = {
    "prompt": AgentNode,
    "prompt_file": AgentNode,
    "run": RunNode,
    "http": HttpNode,
    "value": ValueNode,
    "fail": FailNode,
    "nodes": GroupNode,
}


def _kind_tag(spec: Any) -> str | None:
    if isinstance(spec, BaseNode):
        return f"<{spec.kind}>"
    keys = list(spec) if isinstance(spec, dict) else []
    # A misspelt kind is read as that kind, so that it gets its "did you mean".
    meant = (nearest(key, KIND_KEYS) for key in keys if key not in BaseNode.model_fields)
    key = next((key for key in keys if key in KIND_KEYS), None) or next(filter(None, meant), None)
    return f"<{KIND_KEYS[key].kind}>" if key else None


Node = Annotated[
    Annotated[AgentNode, Tag("<agent>")]
    | Annotated[RunNode, Tag("<run>")]
    | Annotated[HttpNode, Tag("<http>")]
    | Annotated[ValueNode, Tag("<value>")]
    | Annotated[FailNode, Tag("<fail>")]
    | Annotated[GroupNode, Tag("<group>")],
    Discriminator(
        _kind_tag,
        custom_error_type="no_kind",
        custom_error_message=f"a node is a mapping with one of the keys {', '.join(KIND_KEYS)}",
    ),
]


def _declared_input(value: Any) -> Any:
    return {} if value is None else value


class Workflow(Block):
    name: Text | None = None
    """By default the file's name."""
    description: str | None = None
    """Shown by --dry-run."""
    inputs: dict[Name, Annotated[Input, BeforeValidator(_declared_input), AlsoWritten(type="null")]] = Field(
        default_factory=dict
    )
    """What `-i NAME=VALUE` can set."""
    defaults: Defaults = Field(default_factory=Defaults)
    """Settings for the nodes that take them."""
    env: Variables = Field(default_factory=dict)
    """Variables for every node."""
    timeout: TimeLimit | None = None
    """For the nodes of one attempt."""
    max_parallel: Count = 4
    """Agents, commands and requests at once."""
    keep_going: bool = False
    """After a failure, lets the nodes and items that do not depend on it finish."""
    max_attempts: Count = 10
    """Attempts at one run."""
    budget: Budget | None = None
    """Once it is spent, no agent call starts or goes on."""
    worktree: WorktreeKey = None
    """Runs all nodes in one git worktree."""
    sandbox: SandboxKey = None
    """Runs each command and agent in a sandbox."""
    secrets: Texts = Field(default_factory=list)
    """Further variables to mask."""
    not_secrets: Texts = Field(default_factory=list)
    """Variables and inputs that only look like credentials."""
    providers: dict[Name, DeclaredProvider] = Field(default_factory=dict)
    """Your own agent CLIs, by name."""
    limits: dict[Name, ProviderLimits] = Field(default_factory=dict)
    """By provider. They hold across all runs that share $SANDRUN_HOME and set them."""

    def blocks(self) -> dict[BlockSection, dict[str, Node]]:
        return {"nodes": self.nodes, "finally": self.finally_}

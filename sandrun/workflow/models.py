"""The shape of a workflow file."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from sandrun import limits
from sandrun.events import Section as BlockSection
from sandrun.events import Strategy
from sandrun.text import nearest
from sandrun.workflow.fields import (
    SWITCHES,
    Condition,
    Count,
    Data,
    Duration,
    HeaderName,
    Name,
    Section,
    Text,
    Texts,
    TimeLimit,
    Variables,
    expand_shorthand,
)

Permissions = Literal["read-only", "edit", "full"]
Method = Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
Nodes = Annotated[dict[Name, "Node"], Field(min_length=1)]


class Input(Section):
    type: Literal["string", "integer", "number", "boolean", "json"] = "string"
    description: str | None = None
    default: Any = None
    choices: Annotated[list[Any], Field(min_length=1)] | None = None
    secret: bool = False

    @property
    def required(self) -> bool:
        return "default" not in self.model_fields_set


class AgentSettings(Section):
    agent: Text | None = None
    model: Text | None = None
    permissions: Permissions | None = None
    idle_timeout: TimeLimit | None = None
    completion_timeout: Duration | None = None
    stall_timeout: Duration | None = None


class Defaults(AgentSettings):
    timeout: TimeLimit | None = None


class DeclaredProvider(Section):
    command: Annotated[list[str], Field(min_length=1)]
    format: Text = "text"


class Budget(Section):
    usd: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    tokens: Count | None = None

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if self.usd is None and self.tokens is None:
            raise ValueError("give `usd`, `tokens` or both")
        return self


class Rescue(Section):
    fallback: Data = None
    branch: Nodes | None = None
    then: Literal["recover", "stop"] | None = None
    after: Count = 1

    @model_validator(mode="after")
    def _is_one_strategy(self) -> Self:
        if ("fallback" in self.model_fields_set) == (self.branch is not None):
            raise ValueError("give either `fallback` or `branch`")
        if self.branch and not self.then:
            raise ValueError("a branch needs `then: recover` (go on with its output) or `then: stop` (fail after it)")
        if self.then and not self.branch:
            raise ValueError("`then` goes with `branch`, not with `fallback`")
        return self


class Repeat(Section):
    max: Annotated[Count, Field(le=limits.ITEMS)]
    until: Condition | None = None
    on_max: Literal["fail", "succeed"] = "fail"
    patience: Count | None = None


class Expect(Section):
    files: Texts = Field(default_factory=list)
    changes: bool | None = None

    @model_validator(mode="after")
    def _expects_something(self) -> Self:
        if not self.files and self.changes is None:
            raise ValueError("give `files`, `changes` or both")
        return self


class Session(Section):
    continue_: Text | None = Field(None, alias="continue")
    fork: Text | None = None

    @property
    def source(self) -> str:
        return self.continue_ or self.fork or ""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.continue_ is None) == (self.fork is None):
            raise ValueError("give either `continue` or `fork`")
        return self


class Request(Section):
    url: Text
    method: Annotated[Method, BeforeValidator(lambda name: str(name).upper())] = "GET"
    headers: dict[HeaderName, str] = Field(default_factory=dict)
    query: dict[str, Any] = Field(default_factory=dict)
    json_: Data = Field(None, alias="json")
    body: str | None = None

    @property
    def has_json(self) -> bool:
        return "json_" in self.model_fields_set

    @model_validator(mode="after")
    def _has_one_body(self) -> Self:
        if self.has_json and self.body is not None:
            raise ValueError("give `json` or `body`, not both")
        if (self.has_json or self.body is not None) and "method" not in self.model_fields_set:
            raise ValueError("a request with a body needs a `method`, such as POST")
        return self


class WorktreeSettings(Section):
    branch: Text | None = None
    base: Text | None = None
    copy_: Texts = Field(default_factory=list, alias="copy")
    message: Text | None = None
    merge: bool = False
    timeout: TimeLimit | None = None


class MountSettings(Section):
    path: Text
    target: Text | None = None
    writable: bool = False


class SandboxSettings(Section):
    type: Literal["bubblewrap"] = "bubblewrap"
    network: bool = True
    mounts: list[Annotated[MountSettings, expand_shorthand("path")]] = Field(default_factory=list)


def _worktree_switch(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lower() not in SWITCHES:
        raise ValueError("expected true, false or a mapping, such as {branch: NAME, merge: true}")
    return {} if SWITCHES[value.lower()] else None


def _sandbox_switch(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    switch = SWITCHES.get(value.lower())
    return {"type": value} if switch is None else {} if switch else False


WorktreeKey = Annotated[WorktreeSettings | None, BeforeValidator(_worktree_switch)]
SandboxKey = Annotated[
    Annotated[Literal[False] | None, Tag("<off>")] | Annotated[SandboxSettings, Tag("<mapping>")],
    Discriminator(lambda value: "<off>" if value in (None, False) else "<mapping>"),
    BeforeValidator(_sandbox_switch),
]
OnError = Annotated[
    Annotated[Literal["stop", "continue"], Tag("<word>")] | Annotated[Rescue, Tag("<mapping>")],
    Discriminator(lambda value: "<mapping>" if isinstance(value, dict | Rescue) else "<word>"),
]
CommandLine = Annotated[
    Annotated[Text, Tag("<script>")] | Annotated[list[str], Field(min_length=1), Tag("<argv>")],
    Discriminator(lambda value: "<argv>" if isinstance(value, list) else "<script>"),
]


class BaseNode(Section):
    kind: ClassVar[str]

    description: str | None = None
    needs: Texts | None = None
    when: Condition | None = None
    for_each: Data = None
    max_parallel: Count | None = None
    on_error: OnError = "stop"
    worktree: WorktreeKey = None
    sandbox: SandboxKey = None
    repeat: Repeat | None = None
    timeout: TimeLimit | None = None
    cwd: Text | None = None
    env: Variables = Field(default_factory=dict)
    output_schema: Data = None
    expect: Expect | None = None
    always_run: bool = False
    idempotent: bool | None = None

    @property
    def rescue(self) -> Rescue | None:
        return self.on_error if isinstance(self.on_error, Rescue) else None

    @property
    def strategy(self) -> Strategy | None:
        """What lets the run go on after this node fails."""
        if self.rescue is None:
            return "continue" if self.on_error == "continue" else None
        if self.rescue.branch is None:
            return "fallback"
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
    prompt_file: Text | None = None
    on_denied: Literal["fail", "warn"] | None = None
    args: list[str] = Field(default_factory=list)
    session: Session | None = None
    completion_signal: Texts = Field(default_factory=lambda: ["<promise>COMPLETE</promise>"])

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if self.prompt is not None and self.prompt_file is not None:
            raise ValueError("give `prompt` or `prompt_file`, not both")
        return self


class RunNode(BaseNode):
    kind = "run"

    run: CommandLine
    stdin: str | None = None
    idle_timeout: TimeLimit | None = None


class HttpNode(BaseNode):
    kind = "http"

    http: Annotated[Request, expand_shorthand("url")]


class ValueNode(BaseNode):
    kind = "value"

    value: Data


class FailNode(BaseNode):
    kind = "fail"

    fail: Text


class Block(Section):
    """What a group and the workflow itself have in common."""

    nodes: Nodes
    output: Data = None
    finally_: dict[Name, "Node"] = Field(default_factory=dict, alias="finally")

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


def _kind_tag(node: Any) -> str | None:
    if isinstance(node, BaseNode):
        return f"<{node.kind}>"
    keys = list(node) if isinstance(node, dict) else []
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
    description: str | None = None
    inputs: dict[Name, Annotated[Input, BeforeValidator(_declared_input)]] = Field(default_factory=dict)
    defaults: Defaults = Field(default_factory=Defaults)
    env: Variables = Field(default_factory=dict)
    timeout: TimeLimit | None = None
    max_parallel: Count = 4
    max_attempts: Count = 10
    budget: Budget | None = None
    worktree: WorktreeKey = None
    sandbox: SandboxKey = None
    secrets: Texts = Field(default_factory=list)
    providers: dict[Name, DeclaredProvider] = Field(default_factory=dict)

    def blocks(self) -> dict[BlockSection, dict[str, Node]]:
        return {"nodes": self.nodes, "finally": self.finally_}

"""The shape of a workflow file. Each key's docstring is what an editor shows for it."""

from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from sandrun import limits
from sandrun.events import Section as BlockSection
from sandrun.events import Strategy
from sandrun.text import nearest
from sandrun.workflow.fields import (
    ALSO_TEXT,
    SWITCHES,
    AlsoWritten,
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
_IN_LOWER_CASE = AlsoWritten(enum=[name.lower() for name in get_args(Method)])
Nodes = Annotated[dict[Name, "Node"], Field(min_length=1)]


class Input(Section):
    type: Literal["string", "integer", "number", "boolean", "json"] = "string"
    """What `-i NAME=VALUE` is read as."""
    description: str | None = None
    """Shown when the input is missing."""
    default: Any = None
    """Without one, the input is required."""
    choices: Annotated[list[Any], Field(min_length=1)] | None = None
    """The only values allowed."""
    secret: bool = False
    """Masks the value, and never stores it."""

    @property
    def required(self) -> bool:
        return "default" not in self.model_fields_set


class AgentSettings(Section):
    agent: Text | None = None
    """claude, codex, pi, opencode, gemini, copilot, echo, or a name under `providers`."""
    model: Text | None = None
    """The model, by the CLI's name for it."""
    permissions: Permissions | None = None
    """What the agent may do; `edit` by default."""
    idle_timeout: TimeLimit | None = None
    """How long it may print nothing; 10m for an agent."""
    completion_timeout: Duration | None = None
    """How long a finished agent may take to exit; 60s."""
    stall_timeout: Duration | None = None
    """How long the CLI may go on with its own retries; 60s."""


class Defaults(AgentSettings):
    timeout: TimeLimit | None = None
    """For each agent, command and request."""


class DeclaredProvider(Section):
    command: Annotated[list[str], Field(min_length=1)]
    """The whole argv. The prompt comes on stdin."""
    format: Text = "text"
    """`text`, or the built-in CLI whose stream it prints."""


class Budget(Section):
    usd: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Dollars, over all attempts."""
    tokens: Count | None = None
    """Tokens in and out, over all attempts."""

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if self.usd is None and self.tokens is None:
            raise ValueError("give `usd`, `tokens` or both")
        return self


class Rescue(Section):
    fallback: Data = None
    """The value that becomes the node's output."""
    branch: Nodes | None = None
    """Nodes that run after the failure, and can read it."""
    then: Literal["recover", "stop"] | None = None
    """After the branch: go on with its output, or fail with the first error."""
    after: Count = 1
    """The failure at which this applies. Earlier ones fail the run, for a harness to retry."""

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
    """The most rounds."""
    until: Condition | None = None
    """Checked after each round. Without it, an agent's completion signal ends the loop."""
    on_max: Literal["fail", "succeed"] = "fail"
    """What reaching `max` means."""
    patience: Count | None = None
    """Fails after this many rounds in a row that leave the git tree unchanged."""


class Expect(Section):
    files: Texts = Field(default_factory=list)
    """Paths or globs that must exist afterwards."""
    changes: bool | None = None
    """Whether the git tree must change, or must not."""

    @model_validator(mode="after")
    def _expects_something(self) -> Self:
        if not self.files and self.changes is None:
            raise ValueError("give `files`, `changes` or both")
        return self


class Session(Section):
    continue_: Text | None = Field(None, alias="continue")
    """The node whose conversation goes on."""
    fork: Text | None = None
    """The node whose conversation is copied."""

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
    """Values inside it are percent-encoded, unless they start it."""
    method: Annotated[Method, BeforeValidator(lambda name: str(name).upper()), _IN_LOWER_CASE] = "GET"
    """POST and PATCH are not repeated by a resume."""
    headers: dict[HeaderName, str] = Field(default_factory=dict)
    """Their values are never recorded."""
    query: dict[str, Any] = Field(default_factory=dict)
    """Added to the URL. A list repeats the name, and null leaves it out."""
    json_: Data = Field(None, alias="json")
    """Data to send as JSON."""
    body: str | None = None
    """Text to send as it is."""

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
    """By default sandrun/RUN/NODE. A branch that exists is continued."""
    base: Text | None = None
    """The revision that a new branch starts from."""
    copy_: Texts = Field(default_factory=list, alias="copy")
    """Untracked files to copy from your checkout. They are never committed."""
    message: Text | None = None
    """For the commit of what the nodes left."""
    merge: bool = False
    """Merges into the starting branch on success."""
    timeout: TimeLimit | None = None
    """For each git step; 10m."""


class MountSettings(Section):
    path: Text
    """A file or folder of the host."""
    target: Text | None = None
    """Where it appears inside; by default the same path."""
    writable: bool = False
    """Lets the sandbox change it."""


class SandboxSettings(Section):
    type: Literal["bubblewrap"] = "bubblewrap"
    """The back end."""
    network: bool = True
    """With false, nothing is reachable, not even loopback."""
    mounts: list[Annotated[MountSettings, expand_shorthand("path"), ALSO_TEXT]] = Field(default_factory=list)
    """Further paths to show inside."""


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


WorktreeKey = Annotated[
    WorktreeSettings | None, BeforeValidator(_worktree_switch), AlsoWritten(enum=[True, False, *SWITCHES])
]
SandboxKey = Annotated[
    Annotated[Literal[False] | None, Tag("<off>")] | Annotated[SandboxSettings, Tag("<mapping>")],
    Discriminator(lambda value: "<off>" if value in (None, False) else "<mapping>"),
    BeforeValidator(_sandbox_switch),
    AlsoWritten(enum=["bubblewrap", True, *SWITCHES]),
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
    """Calls an agent with this template."""
    prompt_file: Text | None = None
    """Calls an agent with the template in this file, relative to the workflow."""
    on_denied: Literal["fail", "warn"] | None = None
    """What a denied tool does; `fail` by default, and `warn` for `read-only`."""
    args: list[str] = Field(default_factory=list)
    """Added to the CLI's command line."""
    session: Session | None = None
    """Carries on another node's conversation."""
    completion_signal: Texts = Field(default_factory=lambda: ["<promise>COMPLETE</promise>"])
    """The text with which the agent says that all is done."""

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


class HttpNode(BaseNode):
    kind = "http"

    http: Annotated[Request, expand_shorthand("url"), ALSO_TEXT]
    """Sends one request. Any final status but 2xx fails."""


class ValueNode(BaseNode):
    kind = "value"

    value: Data
    """Evaluates a template."""


class FailNode(BaseNode):
    kind = "fail"

    fail: Text
    """Fails with this message; goes with `when`."""


class Block(Section):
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
    max_attempts: Count = 10
    """Attempts at one run."""
    budget: Budget | None = None
    """Once it is spent, no agent call starts."""
    worktree: WorktreeKey = None
    """Runs all nodes in one git worktree."""
    sandbox: SandboxKey = None
    """Runs each command and agent in a sandbox."""
    secrets: Texts = Field(default_factory=list)
    """Further variables to mask."""
    providers: dict[Name, DeclaredProvider] = Field(default_factory=dict)
    """Your own agent CLIs, by name."""

    def blocks(self) -> dict[BlockSection, dict[str, Node]]:
        return {"nodes": self.nodes, "finally": self.finally_}

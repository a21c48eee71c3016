"""The parts of a workflow file that hold no nodes. Each key's docstring is what an editor shows for it."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from sandrun import limits
from sandrun.workflow.fields import (
    ALSO_TEMPLATE,
    ALSO_TEXT,
    SWITCHES,
    AlsoWritten,
    Condition,
    Count,
    Duration,
    Name,
    OnDemand,
    Text,
    Texts,
    TimeLimit,
    YamlModel,
    expand_shorthand,
    from_inputs,
    one_or_more,
)
from sandrun.workflow.hosts import Network
from sandrun.workflow.permissions import Permissions

_Provider = Annotated[Text, from_inputs(None)]


class Input(YamlModel):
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


class AgentChoice(YamlModel):
    """One entry of `agent: [a, b]`."""

    agent: _Provider
    """The provider."""
    model: Text | None = None
    """The model, by that CLI's name for it."""
    args: list[str] | None = None
    """Added to that CLI's command line."""
    effort: Text | None = None
    """How hard that model reasons."""


_IF_LIST = BeforeValidator(lambda value: value if isinstance(value, list) else None)
_UNLESS_LIST = BeforeValidator(lambda value: None if isinstance(value, list) else value)
_Choices = Annotated[list[Annotated[AgentChoice, expand_shorthand("agent"), ALSO_TEXT]], Field(min_length=1)]
AgentChoices = Annotated[_Choices, OnDemand(_Choices)]


def _count_or_none(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("expected a whole number from 1 on, or none") from None


class AgentSettings(YamlModel):
    """The keys that an agent node shares with `defaults`."""

    agent: Annotated[_Provider | None, _UNLESS_LIST] = None
    """The one key `agent` fills this if it is a name, and `choices` if it is a list."""
    choices: Annotated[AgentChoices | None, _IF_LIST, ALSO_TEXT] = Field(default=None, alias="agent")
    """claude, codex, pi, opencode, gemini, copilot, echo, a name under `providers`, or a list to try in turn."""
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
    max_tool_repeats: Annotated[Count | Literal["none"] | None, WrapValidator(_count_or_none)] = None
    """How often a tool call may give the same result with nothing new in between; 20."""
    on_denied: Literal["fail", "warn"] | None = None
    """What a denied tool does; `fail` by default, and `warn` for `read-only`."""
    allow: Texts | None = None
    """Commands that it may run, with any arguments, below `permissions: full`."""
    effort: Text | None = None
    """How hard the model reasons, such as low or high."""


class Defaults(AgentSettings):
    timeout: TimeLimit | None = None
    """For each agent, command and request."""
    args: list[str] | None = None
    """Added to the command line of the default agent."""

    @property
    def first_agent(self) -> str | None:
        if self.choices:
            return self.choices[0].agent
        return self.agent


class Overrides(NamedTuple):
    """What the command line changes about a workflow."""

    agent: str | None = None
    model: str | None = None
    timeout: float | None = None
    idle_timeout: float | None = None
    completion_timeout: float | None = None
    stall_timeout: float | None = None
    max_parallel: int | None = None


class DeclaredProvider(YamlModel):
    command: Annotated[list[str], Field(min_length=1)]
    """The whole argv. The prompt comes on stdin."""
    format: Text = "text"
    """`text`, or the built-in CLI whose stream it prints."""


class _OneOrBoth(YamlModel):
    """A mapping of two keys, of which at least one must be given."""

    @model_validator(mode="after")
    def _has_a_key(self) -> Self:
        if all(value in (None, []) for value in vars(self).values()):
            raise ValueError("give `{}`, `{}` or both".format(*self.keys()))
        return self


class Budget(_OneOrBoth):
    usd: Annotated[float, Field(gt=0, allow_inf_nan=False), from_inputs(), ALSO_TEMPLATE] | None = None
    """Dollars, over all attempts."""
    tokens: Count | None = None
    """Tokens in and out, over all attempts."""


class ProviderLimits(_OneOrBoth):
    max_parallel: Count | None = None
    """Calls at once."""
    per_minute: Count | None = None
    """Calls that start within any minute."""


class Repeat(YamlModel):
    max: Annotated[int, Field(ge=1, le=limits.ITEMS), from_inputs(), ALSO_TEMPLATE]
    """The most rounds."""
    until: Condition | None = None
    """Checked after each round. Without it, an agent's completion signal ends the loop."""
    on_max: Literal["fail", "succeed"] = "fail"
    """What reaching `max` means."""
    patience: Count | None = None
    """Fails after this many rounds in a row that leave the git tree unchanged."""


def _switch_or_any(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("expected true, false or any") from None


class Expect(_OneOrBoth):
    files: Texts = Field(default=[])
    """Paths or globs that must exist afterwards."""
    changes: Annotated[bool | Literal["any"] | None, WrapValidator(_switch_or_any)] = None
    """Whether the git tree must change, or must not. With `any`, an agent in a worktree may leave it as it is."""


def _switch_or_name(value: Any, _: ValidatorFunctionWrapHandler) -> bool | str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("expected true, false or the name of a branch")
    return SWITCHES.get(value.lower(), str(value))


def _switch_or_globs(value: Any, _: ValidatorFunctionWrapHandler) -> bool | list[str]:
    if isinstance(value, str) and value.lower() in SWITCHES:
        return SWITCHES[value.lower()]
    globs = one_or_more(value)
    if not (isinstance(globs, list) and globs and all(isinstance(each, str) and each.strip() for each in globs)):
        raise ValueError("expected true, false or a list of globs, such as [tests, '*.lock']")
    for glob in globs:
        if "{{" in glob or glob.startswith(("/", "!")):
            raise ValueError(f"`{glob}` is no glob from the node's folder; write one such as `tests/**`")
    return list(map(str, globs))


_Protect = Annotated[bool | list[str], WrapValidator(_switch_or_globs), ALSO_TEXT]
Protect = Annotated[_Protect, OnDemand(_Protect)]


class WorktreeSettings(YamlModel):
    branch: Text | None = None
    """By default sandrun/RUN/NODE. A branch that exists is continued."""
    base: Text | None = None
    """The revision that a new branch starts from."""
    copy_: Texts = Field(default=[], alias="copy")
    """Untracked files to copy from your checkout. They are never committed."""
    message: Text | None = None
    """For the commit of what the nodes left."""
    merge: Annotated[bool | str, WrapValidator(_switch_or_name)] = False
    """Lands it on success: on the starting branch, or on this one, from which it then starts."""
    timeout: TimeLimit | None = None
    """For each git step; 10m."""


class MountSettings(YamlModel):
    path: Text
    """A file or folder of the host."""
    target: Text | None = None
    """Where it appears inside; by default the same path."""
    writable: bool = False
    """Lets the sandbox change it."""
    optional: bool = False
    """Leaves it out if the path does not exist."""


class SandboxSettings(YamlModel):
    type: Literal["bubblewrap", "podman", "docker"] = "bubblewrap"
    """The back end."""
    image: Text | None = None
    """For podman and docker: the image, which supplies the system and the agent's CLI."""
    build: Text | None = None
    """In place of `image`: a Containerfile or its folder, from this file."""
    args: list[str] | None = None
    """Added to the engine's `run` command."""
    network: Network = True
    """With false, nothing is reachable, not even loopback. With a list, only those hosts are."""
    mounts: list[Annotated[MountSettings, expand_shorthand("path"), ALSO_TEXT]] = Field(default=[])
    """Further paths to show inside."""

    @model_validator(mode="after")
    def _suits_its_type(self) -> Self:
        if self.type == "bubblewrap":
            for key in ("image", "build", "args"):
                if getattr(self, key) is not None:
                    raise ValueError(f"`{key}` is for a container; add `type: podman` or `type: docker`")
        elif (self.image is None) == (self.build is None):
            raise ValueError(f"give either `image` or `build`, as in {{type: {self.type}, image: NAME}}")
        elif isinstance(self.network, list):
            raise ValueError("a container cannot enforce a list under `network`; give true or false, or use bubblewrap")
        elif any("{{" in text for text in (self.image or "", self.build or "", *(self.args or ()))):
            raise ValueError("`image`, `build` and `args` are not templates")
        elif self.image and not re.fullmatch(r"\w[\w./:@\[\]-]*", self.image):
            raise ValueError(f"`{self.image}` is not the name of an image")
        elif self.args and (not self.args[0].startswith("-") or "--" in self.args):
            raise ValueError("`args` takes options of the engine's `run` command, such as --memory=4g")
        elif not self.network and chooses_network(self.args or ()):
            raise ValueError("`args` chooses a network, which `network: false` forbids")
        return self


def chooses_network(args: Iterable[str]) -> bool:
    return any(each.partition("=")[0] in ("--network", "--net") for each in args)


def _worktree_switch(value: Any) -> Any:
    """Reads `true` as a worktree with all its defaults, and `false` as none."""
    if not isinstance(value, str):
        return value
    if value.lower() not in SWITCHES:
        raise ValueError("expected true, false or a mapping, such as {branch: NAME, merge: true}")
    if SWITCHES[value.lower()]:
        return {}
    return None


def _sandbox_switch(value: Any) -> Any:
    """Reads `true` as a sandbox with all its defaults, and any word but `false` as its `type`."""
    if not isinstance(value, str):
        return value
    switch = SWITCHES.get(value.lower())
    if switch is None:
        return {"type": value}
    if switch:
        return {}
    return False


_WorktreeKey = Annotated[
    WorktreeSettings | None,
    BeforeValidator(_worktree_switch),
    AlsoWritten(enum=[True, False, *SWITCHES]),
]
WorktreeKey = Annotated[_WorktreeKey, OnDemand(_WorktreeKey)]
_SandboxKey = Annotated[
    Annotated[Literal[False] | None, Tag("<off>")] | Annotated[SandboxSettings, Tag("<mapping>")],
    Discriminator(lambda value: "<off>" if value in (None, False) else "<mapping>"),
    BeforeValidator(_sandbox_switch),
    AlsoWritten(enum=["bubblewrap", True, *SWITCHES]),
]
SandboxKey = Annotated[_SandboxKey, OnDemand(_SandboxKey)]


class Settings(YamlModel):
    """The keys that a workflow shares with the settings of a project or a user."""

    defaults: Annotated[Defaults, OnDemand(Defaults)] = Field(default_factory=Defaults.model_construct)
    """Settings for the nodes that take them."""
    budget: Annotated[Budget, OnDemand(Budget)] | None = None
    """Once it is spent, no agent call starts or goes on."""
    free_models: Texts = Field(default=[])
    """Names or globs of models that cost nothing, such as local ones."""
    sandbox: SandboxKey = None
    """Runs each command and agent in a sandbox."""
    secrets: Texts = Field(default=[])
    """Further variables to mask."""
    not_secrets: Texts = Field(default=[])
    """Variables and inputs that only look like credentials."""
    providers: dict[Name, Annotated[DeclaredProvider, OnDemand(DeclaredProvider)]] = Field(default={})
    """Your own agent CLIs, by name."""
    limits: dict[Name, Annotated[ProviderLimits, OnDemand(ProviderLimits)]] = Field(default={})
    """By provider. They hold across all runs that share $SANDRUN_HOME and set them."""

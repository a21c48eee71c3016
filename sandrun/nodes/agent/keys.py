"""The keys of an agent node, and how they are filled from `defaults` and from the command line."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from sandrun.nodes.leaf import LeafNode
from sandrun.providers.registry import CLIS
from sandrun.workflow.fields import OnDemand, Text, Texts, YamlModel
from sandrun.workflow.options import AgentSettings, Defaults, Overrides
from sandrun.workflow.settings import first_set

_CLOCKS = {"idle_timeout": 600.0, "completion_timeout": 60.0, "stall_timeout": 60.0}


class SessionSource(YamlModel):
    continue_: Text | None = Field(None, alias="continue")
    """The node whose conversation goes on."""
    fork: Text | None = None
    """The node whose conversation is copied."""

    @property
    def source(self) -> str:
        return self.continue_ or self.fork or ""

    @property
    def mode(self) -> Literal["continue", "fork"]:
        return "fork" if self.fork else "continue"

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.continue_ is None) == (self.fork is None):
            raise ValueError("give either `continue` or `fork`")
        return self


class AgentKeys(LeafNode, AgentSettings):
    """What a workflow says about one agent node. `AgentNode` adds what is done with that."""

    prompt: Text | None = None
    """Calls an agent with this template."""
    prompt_file: Text | None = None
    """Calls an agent with the template in this file, relative to the workflow."""
    args: list[str] = Field(default=[])
    """Added to the CLI's command line, after those of `defaults`. With `[]`, it gets none of those."""
    session: Annotated[SessionSource, OnDemand(SessionSource)] | None = None
    """Carries on another node's conversation."""
    completion_signal: Texts = Field(default_factory=lambda: ["<promise>COMPLETE</promise>"])
    """The text with which the agent says that all is done."""
    _nearest_args: list[str] = PrivateAttr()

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if self.prompt is not None and self.prompt_file is not None:
            raise ValueError("give `prompt` or `prompt_file`, not both")
        return self

    @property
    def provider(self) -> str | None:
        return self.agent

    @property
    def may_edit(self) -> bool:
        return self.permissions != "read-only"

    @property
    def nearest_args(self) -> list[str]:
        """Returns the nearest list of `args` that is not empty, without the outer ones. Format 1 digested it."""
        return self._nearest_args

    @property
    def asks_for_signal(self) -> bool:
        is_in_prompt = any(signal.strip() in (self.prompt or "") for signal in self.completion_signal)
        return is_in_prompt or "completion_signal" in self.model_fields_set

    def templates(self) -> dict[str, Any]:
        key = "prompt_file" if self.prompt_file else "prompt"
        return {"model": self.model, "args": self.args, "allow": self.allow, key: self.prompt}

    def read_files(self, read: Callable[[str, str], str | None]) -> None:
        if self.prompt_file:
            self.prompt = read("prompt_file", self.prompt_file)

    def apply_defaults(self, defaults: Defaults, flags: Overrides) -> list[Self]:
        """Makes this the node for the first agent of its list, and returns a copy for each further one."""
        # A node that asks to be read-only is not widened by commands meant for those that edit.
        if self.allow is None and (self.permissions != "read-only" or defaults.permissions == "read-only"):
            self.allow = defaults.allow
        self.permissions = self.permissions or defaults.permissions or "edit"
        self.on_denied = self.on_denied or defaults.on_denied or ("fail" if self.may_edit else "warn")
        self.max_tool_repeats = self.max_tool_repeats or defaults.max_tool_repeats
        for clock, built_in in _CLOCKS.items():
            given = [getattr(source, clock) for source in (flags, self, defaults)]
            setattr(self, clock, first_set(*given, built_in))

        first, *others = _choices(self, defaults, flags)
        self._nearest_args = next(filter(None, reversed(first["args"])), [])
        for choice in (first, *others):
            choice["args"] = _joined_args(choice["args"])
        for name, value in first.items():
            setattr(self, name, value)
        return [self.model_copy(update=each) for each in others]


def _choices(spec: AgentKeys, defaults: Defaults, flags: Overrides) -> list[dict[str, Any]]:
    """The `agent`, `model`, `args` and `effort` of each provider that a node tries, in order.

    A choice's `args` are all the lists that apply to it, the nearest last.
    """
    written = _listed(spec) or _listed(defaults) or [{"agent": None}]
    choices = [_filled(choice, spec, defaults, is_first=number == 0) for number, choice in enumerate(written)]
    if flags.agent:
        choices = [_choice_for(flags.agent, choices, spec, defaults)]
    if flags.model:
        for choice in choices:
            if choice["agent"] == choices[0]["agent"]:
                choice["model"] = flags.model
    return choices


def _listed(settings: AgentSettings) -> list[dict[str, Any]]:
    """Returns the providers that `agent` names, whether it is one name or a list, each as a choice."""
    if settings.agent:
        return [{"agent": settings.agent}]
    return [vars(each) for each in settings.choices or []]


def _filled(choice: dict[str, Any], spec: AgentKeys, defaults: Defaults, is_first: bool) -> dict[str, Any]:
    """Returns a choice with its `model`, `args` and `effort` filled in from the node and `defaults`.

    A `model` or `args` goes only to the provider that it was written for. Beside a list, that is the first.
    """
    agent = choice["agent"]
    default = next(iter(_listed(defaults)), {})
    is_default = agent == default["agent"] if default else is_first
    model = choice.get("model")
    args = [choice.get("args") or []]
    if is_first:
        model = spec.model or model
        args.append(spec.args)
    if is_default:
        model = model or default.get("model") or defaults.model
        wants_no_args = choice.get("args") == [] or ("args" in spec.model_fields_set and not spec.args)
        if not wants_no_args:
            args.insert(0, defaults.args or [])
    effort = choice.get("effort") or spec.effort or _default_effort(agent, is_default, defaults)
    return {"agent": agent, "model": model or None, "args": args, "effort": effort}


def _choice_for(agent: str, choices: list[dict[str, Any]], spec: AgentKeys, defaults: Defaults) -> dict[str, Any]:
    """The choice for --agent, which keeps what was written for that provider or for none."""
    for choice in choices:
        if choice["agent"] in (None, agent):
            return choice | {"agent": agent}
    return _filled({"agent": agent}, spec, defaults, is_first=False)


def _default_effort(agent: str | None, is_default: bool, defaults: Defaults) -> str | None:
    """Returns the `effort` of `defaults` for a provider. Any but the default one gets it only if it has that level."""
    if not defaults.effort or agent is None or agent not in CLIS:
        return defaults.effort
    levels = CLIS[agent].efforts
    if defaults.first_agent and (is_default or defaults.effort in levels):
        return defaults.effort
    if not defaults.first_agent and levels:
        return defaults.effort  # It was written for any provider, so a level that this one lacks is reported.
    return None


def _joined_args(lists: list[list[str]]) -> list[str]:
    """Joins lists of arguments. An option that two have with the same values is given once, as some CLIs insist."""
    joined: list[str] = []
    for nearer in lists:
        repeated = _options_in(nearer)
        kept = [option for option in _options_in(joined) if option not in repeated]
        joined = [word for option in kept for word in option] + nearer
    return joined


def _options_in(args: list[str]) -> list[list[str]]:
    """Each word that starts with a dash, with the words after it that do not."""
    options: list[list[str]] = []
    for word in args:
        if word.startswith("-") or not options:
            options.append([])
        options[-1].append(word)
    return options

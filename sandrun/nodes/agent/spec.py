"""An agent node: its keys, their defaults, and the providers that it tries."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, Self

from pydantic import Field, PrivateAttr, model_validator

from sandrun.errors import AgentError
from sandrun.nodes.agent.call import prepare_call
from sandrun.nodes.agent.cli_version import UnsupportedVersion, as_installed
from sandrun.nodes.agent.in_sandbox import with_login
from sandrun.nodes.agent.inner_sandbox import inner_sandbox_error
from sandrun.nodes.contexts import PrepareContext
from sandrun.nodes.leaf import Action, LeafNode
from sandrun.process.spawn import Spawner
from sandrun.providers.base import Provider
from sandrun.providers.registry import BUILT_IN, CLIS, declared_provider
from sandrun.workflow.checks import Problems
from sandrun.workflow.fields import Text, Texts, YamlModel
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.models import Workflow
from sandrun.workflow.options import AgentSettings, DeclaredProvider, Defaults, Overrides
from sandrun.workflow.settings import first_set
from sandrun.workflow.templates import is_template

_CLOCKS = {"idle_timeout": 600.0, "completion_timeout": 60.0, "stall_timeout": 60.0}


class SessionSource(YamlModel):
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


class AgentNode(LeafNode, AgentSettings):
    kind, kind_keys = "agent", ("prompt", "prompt_file")
    default_timeout, starts_program, calls_agent = 3600.0, True, True

    prompt: Text | None = None
    """Calls an agent with this template."""
    prompt_file: Text | None = None
    """Calls an agent with the template in this file, relative to the workflow."""
    args: list[str] = Field(default=[])
    """Added to the CLI's command line, after those of `defaults`. With `[]`, it gets none of those."""
    session: SessionSource | None = None
    """Carries on another node's conversation."""
    completion_signal: Texts = Field(default_factory=lambda: ["<promise>COMPLETE</promise>"])
    """The text with which the agent says that all is done."""
    _nearest_args: list[str] = PrivateAttr()

    @property
    def may_edit(self) -> bool:
        return self.permissions != "read-only"

    @property
    def nearest_args(self) -> list[str]:
        """Its `args` without those that they were added to. Records of format 1 were digested with these."""
        return self._nearest_args

    @property
    def asks_for_signal(self) -> bool:
        is_in_prompt = any(signal.strip() in (self.prompt or "") for signal in self.completion_signal)
        return is_in_prompt or "completion_signal" in self.model_fields_set

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if self.prompt is not None and self.prompt_file is not None:
            raise ValueError("give `prompt` or `prompt_file`, not both")
        return self

    @property
    def provider(self) -> str | None:
        return self.agent

    def templates(self) -> dict[str, Any]:
        key = "prompt_file" if self.prompt_file else "prompt"
        return {"model": self.model, "args": self.args, "allow": self.allow, key: self.prompt}

    def apply_defaults(self, defaults: Defaults, flags: Overrides) -> list[Self]:
        # A node that asks to be read-only is not widened by commands meant for those that edit.
        if self.allow is None and (self.permissions != "read-only" or defaults.permissions == "read-only"):
            self.allow = defaults.allow
        self.permissions = self.permissions or defaults.permissions or "edit"
        self.on_denied = self.on_denied or defaults.on_denied or ("warn" if self.permissions == "read-only" else "fail")
        self.max_tool_repeats = self.max_tool_repeats or defaults.max_tool_repeats
        for clock, built_in in _CLOCKS.items():
            setattr(self, clock, first_set(*(getattr(source, clock) for source in (flags, self, defaults)), built_in))
        first, *others = _choices(self, defaults, flags)
        self._nearest_args = next(filter(None, reversed(first["args"])), [])
        for choice in (first, *others):
            choice["args"] = reduce(_add_args, choice["args"], list[str]())
        for name, value in first.items():
            setattr(self, name, value)
        return [self.model_copy(update=each) for each in others]

    def read_files(self, read: Callable[[str, str], str | None]) -> None:
        if self.prompt_file:
            self.prompt = read("prompt_file", self.prompt_file)

    def warnings(self, node: GraphNode, loaded: LoadedWorkflow) -> Problems:
        for name in node.providers:
            if name in loaded.workflow.providers and self.permissions == "read-only":
                yield (), f"only {name}'s own command can enforce `read-only`; it is told in $SANDRUN_PERMISSIONS"
        if self.agent in CLIS and node.sandbox and node.sandbox.network is False:
            yield (), f"with `network: false`, {self.agent} cannot reach its model"

    def needed_program(self, workflow: Workflow) -> tuple[str, str] | None:
        if is_template(str(self.agent)):
            return None
        provider = provider_named(str(self.agent), workflow.providers)
        return provider.program, provider.install

    def prepare(self, context: PrepareContext) -> Action:
        return prepare_call(self, context, self._provider_in(context))

    async def prepare_to_run(self, context: PrepareContext, spawner: Spawner) -> Action:
        """For the version of its CLI that this node would start."""
        provider = self._provider_in(context)
        seen = with_login(context, provider) if provider.for_version and context.sandbox else context
        try:
            provider = await as_installed(provider, seen.cwd, seen.env, spawner, seen.sandbox)
        except UnsupportedVersion as error:
            raise AgentError(str(error), retryable=False) from None
        if context.sandbox and (refusal := await inner_sandbox_error(self, context.sandbox, context.declared, spawner)):
            raise refusal
        return prepare_call(self, context, provider)

    def _provider_in(self, context: PrepareContext) -> Provider:
        return provider_named(str(self.agent), context.providers, lambda item: context.render.text(item, "command"))


def agents_of(node: GraphNode) -> list[AgentNode]:
    """An agent node as each provider of its list would get it, in order. Empty for any other kind."""
    return [each for each in (node.spec, *node.backups) if isinstance(each, AgentNode)]


def session_of(node: GraphNode) -> SessionSource | None:
    return node.spec.session if isinstance(node.spec, AgentNode) else None


def provider_named(name: str, declared: Mapping[str, DeclaredProvider], render: Callable[[str], str] = str) -> Provider:
    if name in declared:
        return declared_provider([render(item) for item in declared[name].command], declared[name].format)
    return BUILT_IN[name]


def _choices(spec: AgentNode, defaults: Defaults, flags: Overrides) -> list[dict[str, Any]]:
    """A `model` or `args` goes only to the provider that it was written for: beside a list, that is the first.

    A choice's `args` are all the lists that apply to it, the nearest last.
    """
    written = _listed(spec) or _listed(defaults) or [{"agent": None}]
    usual = next(iter(_listed(defaults)), {})
    choices = []
    for number, choice in enumerate(written):
        own = {} if number else {"model": spec.model, "args": spec.args}
        is_usual = choice["agent"] == usual.get("agent") if usual else number == 0
        model = own.get("model") or choice.get("model") or (is_usual and (usual.get("model") or defaults.model)) or None
        args = [choice.get("args") or [], own.get("args") or []]
        is_turned_off = choice.get("args") == [] or ("args" in spec.model_fields_set and not spec.args)
        if is_usual and not is_turned_off:
            args.insert(0, defaults.args or [])
        effort = choice.get("effort") or spec.effort or _usual_effort(choice["agent"], is_usual, defaults)
        choices.append({"agent": choice["agent"], "model": model, "args": args, "effort": effort})
    if flags.agent:
        bare: dict[str, Any] = {"model": None, "args": []}
        bare["effort"] = spec.effort or _usual_effort(flags.agent, False, defaults)
        kept = next((each for each in choices if each["agent"] in (None, flags.agent)), bare)
        choices = [kept | {"agent": flags.agent}]
    if flags.model:
        for choice in choices:
            choice["model"] = flags.model if choice["agent"] == choices[0]["agent"] else choice["model"]
    return choices


def _add_args(inherited: list[str], own: list[str]) -> list[str]:
    """An option that both have with the same values is given once, as some CLIs refuse it twice."""
    repeated = _options_in(own)
    return [word for option in _options_in(inherited) if option not in repeated for word in option] + own


def _options_in(args: list[str]) -> list[list[str]]:
    """Each word that starts with a dash, with the words after it that do not."""
    options: list[list[str]] = []
    for word in args:
        if word.startswith("-") or not options:
            options.append([])
        options[-1].append(word)
    return options


def _usual_effort(agent: str | None, is_usual: bool, defaults: Defaults) -> str | None:
    """It reaches a provider other than the default one only if that has such a level."""
    if defaults.effort and not (is_usual and defaults.first_agent) and agent and agent in CLIS:
        has_any = CLIS[agent].efforts
        return defaults.effort if defaults.effort in has_any or (has_any and not defaults.first_agent) else None
    return defaults.effort


def _listed(settings: AgentSettings) -> list[dict[str, Any]]:
    return [{"agent": settings.agent}] if settings.agent else [vars(each) for each in settings.choices or []]

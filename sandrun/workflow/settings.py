"""Fills in each node's settings: a flag beats the node, the node beats `defaults`, and those beat the built-in."""

import math
from typing import Any, TypeVar

from sandrun.light_dataclasses import light_dataclass
from sandrun.workflow.graph import Graph
from sandrun.workflow.models import AgentNode, HttpNode, RunNode, Workflow
from sandrun.workflow.options import AgentSettings, Defaults

NODE_TIMEOUT = 3600.0
HTTP_TIMEOUT = 10.0
IDLE_TIMEOUT = 600.0
COMPLETION_TIMEOUT = 60.0
STALL_TIMEOUT = 60.0

T = TypeVar("T")


@light_dataclass
class Overrides:
    """What the command line changes about a workflow."""

    agent: str | None = None
    model: str | None = None
    timeout: float | None = None
    idle_timeout: float | None = None
    completion_timeout: float | None = None
    stall_timeout: float | None = None
    max_parallel: int | None = None


def apply_settings(workflow: Workflow, graph: Graph, flags: Overrides) -> None:
    workflow.timeout = _first(flags.timeout, workflow.timeout, math.inf)
    workflow.max_parallel = _first(flags.max_parallel, workflow.max_parallel)
    defaults = workflow.defaults
    for node in graph.nodes.values():
        match spec := node.spec:
            case AgentNode():
                node.agents = _apply_to_agent(spec, defaults, flags)
            case RunNode():
                spec.timeout = _first(spec.timeout, defaults.timeout, NODE_TIMEOUT)
                spec.idle_timeout = _first(flags.idle_timeout, spec.idle_timeout, defaults.idle_timeout, math.inf)
            case HttpNode():
                spec.timeout = _first(spec.timeout, defaults.timeout, HTTP_TIMEOUT)
        spec.timeout = _first(spec.timeout, math.inf)
        declared = (each.spec.idempotent for each in reversed(node.lineage) if each.encloses(node))
        node.says_idempotent = next((value for value in declared if value is not None), None)
    for node in graph.nodes.values():
        posts = isinstance(node.spec, HttpNode) and node.spec.http.method in ("POST", "PATCH")
        node.spec.idempotent = _first(node.says_idempotent, not posts)


def _apply_to_agent(spec: AgentNode, defaults: Defaults, flags: Overrides) -> list[AgentNode]:
    """Returns the node for each of its providers."""
    spec.permissions = spec.permissions or defaults.permissions or "edit"
    spec.on_denied = spec.on_denied or ("warn" if spec.permissions == "read-only" else "fail")
    spec.timeout = _first(spec.timeout, defaults.timeout, NODE_TIMEOUT)
    for clock, built_in in (
        ("idle_timeout", IDLE_TIMEOUT),
        ("completion_timeout", COMPLETION_TIMEOUT),
        ("stall_timeout", STALL_TIMEOUT),
    ):
        setattr(spec, clock, _first(*(getattr(source, clock) for source in (flags, spec, defaults)), built_in))
    first, *backups = _choices(spec, defaults, flags)
    others = [spec.model_copy(update=each) for each in backups]
    for name, value in first.items():
        setattr(spec, name, value)
    return [spec, *others]


def _choices(spec: AgentNode, defaults: Defaults, flags: Overrides) -> list[dict[str, Any]]:
    """A `model` or `args` goes only to the provider that it was written for: beside a list, that is the first."""
    written = _listed(spec) or _listed(defaults) or [{"agent": None}]
    usual = next(iter(_listed(defaults)), {})
    choices = []
    for number, choice in enumerate(written):
        own = {} if number else {"model": spec.model, "args": spec.args}
        is_usual = choice["agent"] == usual.get("agent") if usual else number == 0
        model = own.get("model") or choice.get("model") or (is_usual and (usual.get("model") or defaults.model)) or None
        args = own.get("args") or choice.get("args") or []
        choices.append(
            {"agent": choice["agent"], "model": model, "args": args, "effort": choice.get("effort") or spec.effort}
        )
    if flags.agent:
        bare: dict[str, Any] = {"model": None, "args": [], "effort": spec.effort}
        choices = [
            next((each for each in choices if each["agent"] in (None, flags.agent)), bare) | {"agent": flags.agent}
        ]
    if flags.model:
        for choice in choices:
            choice["model"] = flags.model if choice["agent"] == choices[0]["agent"] else choice["model"]
    return choices


def _listed(settings: AgentSettings) -> list[dict[str, Any]]:
    return [{"agent": settings.agent}] if settings.agent else [vars(each) for each in settings.choices or []]


def _first(*choices: T | None) -> T:
    return next(choice for choice in choices if choice is not None)

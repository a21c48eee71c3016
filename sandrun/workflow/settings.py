"""Fills in each node's settings: a flag beats the node, the node beats `defaults`, and those beat the built-in."""

import math
from typing import TypeVar

from sandrun.frozen import frozen
from sandrun.workflow.models import AgentNode, HttpNode, RunNode, Workflow
from sandrun.workflow.options import Defaults
from sandrun.workflow.outline import Outline

NODE_TIMEOUT = 3600.0
HTTP_TIMEOUT = 10.0
IDLE_TIMEOUT = 600.0
COMPLETION_TIMEOUT = 60.0
STALL_TIMEOUT = 60.0

T = TypeVar("T")


@frozen
class Overrides:
    """What the command line changes about a workflow."""

    agent: str | None = None
    model: str | None = None
    timeout: float | None = None
    idle_timeout: float | None = None
    completion_timeout: float | None = None
    stall_timeout: float | None = None
    max_parallel: int | None = None


def apply_settings(workflow: Workflow, outline: Outline, flags: Overrides) -> None:
    workflow.timeout = _first(flags.timeout, workflow.timeout, math.inf)
    workflow.max_parallel = _first(flags.max_parallel, workflow.max_parallel)
    defaults = workflow.defaults
    for place in outline.places.values():
        match node := place.node:
            case AgentNode():
                _apply_to_agent(node, defaults, flags)
            case RunNode():
                node.timeout = _first(node.timeout, defaults.timeout, NODE_TIMEOUT)
                node.idle_timeout = _first(flags.idle_timeout, node.idle_timeout, defaults.idle_timeout, math.inf)
            case HttpNode():
                node.timeout = _first(node.timeout, defaults.timeout, HTTP_TIMEOUT)
        node.timeout = _first(node.timeout, math.inf)
        declared = (each.node.idempotent for each in reversed(place.lineage) if each.encloses(place))
        place.says_idempotent = next((value for value in declared if value is not None), None)
    for place in outline.places.values():
        posts = isinstance(place.node, HttpNode) and place.node.http.method in ("POST", "PATCH")
        place.node.idempotent = _first(place.says_idempotent, not posts)


def _apply_to_agent(node: AgentNode, defaults: Defaults, flags: Overrides) -> None:
    written_for = node.agent or defaults.agent
    if defaults.agent in (None, written_for):
        node.model = node.model or defaults.model
    node.agent = flags.agent or written_for
    if written_for not in (None, node.agent):
        node.model, node.args = None, []
    node.model = flags.model or node.model
    node.permissions = node.permissions or defaults.permissions or "edit"
    node.on_denied = node.on_denied or ("warn" if node.permissions == "read-only" else "fail")
    node.timeout = _first(node.timeout, defaults.timeout, NODE_TIMEOUT)
    for clock, built_in in (
        ("idle_timeout", IDLE_TIMEOUT),
        ("completion_timeout", COMPLETION_TIMEOUT),
        ("stall_timeout", STALL_TIMEOUT),
    ):
        setattr(node, clock, _first(*(getattr(source, clock) for source in (flags, node, defaults)), built_in))


def _first(*choices: T | None) -> T:
    return next(choice for choice in choices if choice is not None)

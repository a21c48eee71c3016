"""The kinds of node, by the key that makes a node that kind."""

from collections.abc import Mapping

from sandrun.lazy_imports import LazyImports
from sandrun.workflow.models import BaseNode

CLASS_BY_KEY = {
    "prompt": "sandrun.nodes.agent.spec.AgentNode",
    "prompt_file": "sandrun.nodes.agent.spec.AgentNode",
    "run": "sandrun.nodes.command.RunNode",
    "http": "sandrun.nodes.http.HttpNode",
    "ask": "sandrun.nodes.ask.AskNode",
    "value": "sandrun.nodes.value.ValueNode",
    "fail": "sandrun.nodes.value.FailNode",
    "nodes": "sandrun.workflow.models.GroupNode",
    "uses": "sandrun.workflow.models.UsesNode",
    "check": "sandrun.nodes.command.CheckNode",
}
"""Messages list the keys in this order."""

KINDS: Mapping[str, type[BaseNode]] = LazyImports(CLASS_BY_KEY)

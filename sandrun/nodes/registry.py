"""The kinds of node, by the key that makes a node that kind."""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module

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


class _Kinds(Mapping[str, type[BaseNode]]):
    """A run imports only the kinds that its workflow has."""

    def __getitem__(self, key: str) -> type[BaseNode]:
        return _imported(CLASS_BY_KEY[key])

    def __contains__(self, key: object) -> bool:
        return key in CLASS_BY_KEY

    def __iter__(self) -> Iterator[str]:
        return iter(CLASS_BY_KEY)

    def __len__(self) -> int:
        return len(CLASS_BY_KEY)


@cache
def _imported(dotted_name: str) -> type[BaseNode]:
    module, _, name = dotted_name.rpartition(".")
    kind: type[BaseNode] = getattr(import_module(module), name)
    return kind


KINDS = _Kinds()

"""The kinds of node, in the order in which messages list them."""

from sandrun.nodes.agent.spec import AgentNode
from sandrun.nodes.ask import AskNode
from sandrun.nodes.command import CheckNode, RunNode
from sandrun.nodes.http import HttpNode
from sandrun.nodes.value import FailNode, ValueNode
from sandrun.workflow.models import BaseNode, GroupNode, UsesNode

KINDS: list[type[BaseNode]] = [
    AgentNode,
    RunNode,
    HttpNode,
    AskNode,
    ValueNode,
    FailNode,
    GroupNode,
    UsesNode,
    CheckNode,
]
KINDS_BY_KEY = {key: kind for kind in KINDS for key in kind.kind_keys}

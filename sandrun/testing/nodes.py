"""The nodes that a case can name."""

from sandrun.nodes.leaf import LeafNode
from sandrun.nodes.value import FailNode, ValueNode
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.models import BaseNode


def all_nodes(loaded: LoadedWorkflow) -> dict[str, GraphNode]:
    return loaded.graph.nodes


def needs_stub(spec: BaseNode) -> bool:
    """The harmless kinds are the ones listed, so that a new kind never runs unasked."""
    return isinstance(spec, LeafNode) and not isinstance(spec, ValueNode | FailNode)

"""Finds a run's secrets before anything is printed or stored.

Most are in the environment or the inputs. Others are made by a node, and reach a secret variable through templates.
`SecretFlows` follows each such variable back to where its value first appears. What that node prints is held back until
it ends, when the secret is known.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, Literal

from sandrun.errors import TemplateError
from sandrun.masking import Masker, labels_in
from sandrun.masking.credentials import Flow, Secrecy, credentials_in, secrecy_of
from sandrun.nodes.leaf import LeafNode
from sandrun.text import as_text, to_bytes
from sandrun.workflow.graph import Graph, GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.template_fields import items_template
from sandrun.workflow.templates import Read, Renderer, is_template, strings_in

_SHORTEST_SECRET_PART = 8
_Key = Literal["env", "for_each", "other"]
"""Where a template stands. The first two do not see their node's own `env`, and `for_each` not its own item."""

_MOST_KEYS = 12
_KEEPS_THE_VALUE = r"\|\s*(?:trim|fromjson|string)\b|\.strip\(\)|[()\s]"
_PLAIN_READ = r"""\{\{(\w+(?:\.[\w-]+|\[\d+\]|\['[^']*'\]|\["[^"]*"\])*)\}\}"""


def add_env_secrets(masker: Masker, loaded: LoadedWorkflow, env: Mapping[str, str]) -> None:
    masker.overrule([name for each in loaded.graph.graphs for name in each.workflow.not_secrets])
    masker.add_variables(env, loaded.graph.secrets)
    _add_given_flows(masker, loaded, "env", env)


def add_input_secrets(masker: Masker, loaded: LoadedWorkflow, inputs: Mapping[str, Any], owner: str = "") -> None:
    """Adds the secrets in a file's inputs to the masker. For a used file, `owner` is the prefix of their labels."""
    for name, value in inputs.items():
        if loaded.workflow.inputs[name].secret and value is not None:
            masker.add(f"{owner}inputs.{name}", as_text(value))
            for location, text in strings_in(value):
                if location and len(text) >= _SHORTEST_SECRET_PART and text != location[-1]:
                    masker.add(".".join(map(str, (f"{owner}inputs", name, *location))), text)
        masker.add_found(credentials_in(f"{owner}inputs.{name}", name, value), name)
    if not owner:
        _add_given_flows(masker, loaded, "inputs", inputs)


def _add_given_flows(masker: Masker, loaded: LoadedWorkflow, root: str, values: Mapping[str, Any]) -> None:
    """Masks the parts of `values` that flow into a secret variable. `root` says if they are `inputs` or `env`."""
    for start, name, flow in secret_flows(loaded).given:
        if start == root and name in values:
            owner = f"inputs.{name}" if root == "inputs" else name
            masker.add_found(flow.secrets_in(owner, values[name]), None if flow.secrecy is Secrecy.DECLARED else name)


def holds_own_secret(masker: Masker, name: str, value: Any) -> bool:
    """Tells whether an input holds a secret that no later attempt can know unless it is given the input again."""
    labels = labels_in([to_bytes(as_text(masker.mask(value)))])
    return any(f"{label}.".startswith(f"inputs.{name}.") for label in labels)


def add_declared_secrets(
    masker: Masker, loaded: LoadedWorkflow, declared: Mapping[str, str], render: Renderer, owner: str
) -> None:
    """Adds the secrets in the file's own `env` sections, as far as they are known before any node runs."""
    listed = loaded.graph.secrets
    masker.add_variables(declared, listed, f"{owner}env.")
    for node in loaded.graph.named.values():
        for name, source in node.spec.env.items():
            if all(read[0] in ("inputs", "env") for read in loaded.templates.reads(source)):
                with suppress(TemplateError):
                    masker.add_variables({name: render.text(source, name)}, listed, f"{node.id}.")
    if not owner:  # The top file's flows cover the used files too.
        for writer, value, flow in secret_flows(loaded).written:
            masker.add_found(flow.secrets_in(f"{writer}.written", value))


class SecretFlows:
    """The sources of a workflow's secret variables. A flow says where in its source's value the secret lies."""

    def __init__(self, graph: Graph) -> None:
        self._followed_inputs: set[tuple[Graph, str, Flow]] = set()
        self._of_nodes: dict[str, dict[tuple[str, Flow], None]] = defaultdict(dict)
        self.given: list[tuple[str, str, Flow]] = []
        """The flows that start in `inputs` or `env`, with the name there."""
        self.written: list[tuple[str, Any, Flow]] = []
        """The flows that start in a value written in the file, each with the node that holds it."""
        not_secrets = {name for each in graph.graphs for name in each.workflow.not_secrets}
        for used in graph.graphs[1:]:
            for name, declared in used.workflow.inputs.items():
                secrecy = _secrecy(name, declared.secret, not_secrets)
                if secrecy:
                    self._follow_input(used, name, Flow(name, secrecy))
        for node in graph.root.walk():
            for name, source in node.spec.env.items():
                secrecy = _secrecy(name, name in graph.secrets, not_secrets)
                if secrecy and is_template(source):
                    self._follow_template(source, node, Flow(name, secrecy), "env")

    def of(self, node_id: str) -> list[tuple[str, Flow]]:
        """Returns the flows that start at a node, each with its field, such as `output`, `stdout` or `items`."""
        return list(self._of_nodes.get(node_id, ()))

    def _follow_data(self, data: Any, node: GraphNode, flow: Flow, under: _Key = "other") -> None:
        """Follows the flow back through `data`, which is YAML whose texts may be templates."""
        if isinstance(data, str) and is_template(data):
            self._follow_template(data, node, flow, under)
        elif not any(is_template(text) for _, text in strings_in(data)):
            self.written.append((node.id or "env", data, flow))
        else:
            items = data if isinstance(data, dict) else {str(index): item for index, item in enumerate(data)}
            key = flow.keys[0] if flow.keys else None
            if key in items:
                self._follow_data(items[key], node, flow._replace(keys=flow.keys[1:]), under)
                return
            inner = flow._replace(keys=flow.keys[1:] if key == "*" else ())
            for item in items.values():
                self._follow_data(item, node, inner, under)

    def _follow_template(self, source: str, node: GraphNode, flow: Flow, under: _Key = "other") -> None:
        plain_read = _plain_read(source)
        if plain_read:
            self._follow_read((*plain_read, *flow.keys)[:_MOST_KEYS], node, flow, under)
            return
        for read in sorted(node.graph.templates.reads(source)):
            # It may only choose the secret, or be the user or host beside it, so it must look more like one.
            is_result = read[0] in ("nodes", "iteration")
            if is_result and not re.search(r"\bif\b", source):
                secrecy = flow.secrecy
            elif is_result:
                secrecy = min(flow.secrecy, Secrecy.SECRET)
            else:
                secrecy = min(flow.secrecy, Secrecy.SECRET_IF_RANDOM)
            self._follow_read(read, node, flow._replace(secrecy=secrecy), under)

    def _follow_read(self, read: Read, node: GraphNode, flow: Flow, under: _Key) -> None:
        match read:
            case ("nodes", node_id, *keys) | ("iteration", "previous", node_id, *keys):
                if node_id in node.graph.named:
                    self._follow_result(node.graph.named[node_id], keys, flow)
            case ("item", *keys):
                around = node.lineage_in_file[:-1] if under == "for_each" else node.lineage_in_file
                fan_outs = [each for each in around if each.spec.for_each is not None]
                if fan_outs:
                    self._follow_node(fan_outs[-1], "items", flow._replace(keys=("*", *keys)))
            case ("inputs", name, *keys):
                self._follow_input(node.graph, name, flow._replace(keys=tuple(keys)))
            case ("env", name, *keys):
                self._follow_variable(name, node, flow._replace(keys=tuple(keys)), under)

    def _follow_input(self, graph: Graph, name: str, flow: Flow) -> None:
        caller = graph.root.parent
        if caller is None:
            self.given.append(("inputs", name, flow))
        elif name in graph.workflow.inputs and (graph, name, flow) not in self._followed_inputs:
            self._followed_inputs.add((graph, name, flow))
            arguments = caller.spec.templates()["with"]
            if name in arguments:
                self._follow_data(arguments[name], caller, flow)
            else:
                self.written.append((caller.id, graph.workflow.inputs[name].default, flow))

    def _follow_variable(self, name: str, node: GraphNode, flow: Flow, under: _Key) -> None:
        for holder in reversed(node.lineage if under == "other" else node.lineage[:-1]):
            if name in holder.spec.env:
                self._follow_data(holder.spec.env[name], holder, flow, "env")
                return
        self.given.append(("env", name, flow))

    def _follow_result(self, source: GraphNode, keys: list[str], flow: Flow) -> None:
        field, *rest = keys or ["output"]
        if field == "results":
            field, *rest = _without_index(rest) or ["output"]
        elif source.spec.for_each is not None:
            rest = _without_index(rest)
        if field == "item":
            field = "items"
            rest = ["*", *rest]
        if field in ("output", "stdout", "stderr", "messages", "items"):
            self._follow_node(source, field, flow._replace(keys=tuple(rest)))

    def _follow_node(self, source: GraphNode, field: str, flow: Flow) -> None:
        spec = source.spec
        is_a_guess = flow.secrecy < Secrecy.SECRET
        if (field, flow) in self._of_nodes[source.id] or (is_a_guess and spec.calls_agent):
            return
        self._of_nodes[source.id][field, flow] = None
        if field == "items":
            self._follow_data(items_template(spec), source, flow, "for_each")
            return
        if field == "output" and spec.rescue:
            self._follow_data(spec.rescue.fallback, source, flow)
            self._follow_last(source.block("branch"), flow)
        outputs = source.body.spec.output_templates()
        if outputs:
            self._follow_data(outputs[0], source.body, flow)
        else:
            self._follow_last(source.body.block("nodes"), flow)
        if not (isinstance(spec, LeafNode) and flow.secrecy):
            return
        # A command such as `jq` may pick the secret out of an earlier result.
        for template, secrecy in spec.filtered_templates():
            for read in sorted(source.graph.templates.reads(template)):
                if read[0] in ("nodes", "iteration"):
                    self._follow_read(read, source, Flow(flow.variable, secrecy), "other")

    def _follow_last(self, block: list[GraphNode], flow: Flow) -> None:
        """Follows the flow into each node that may give the block's output: the last one that is not skipped."""
        for node in reversed(block):
            self._follow_result(node, ["output", *flow.keys], flow)
            if node.spec.when is None:
                return


_flows_of = cache(SecretFlows)


def secret_flows(loaded: LoadedWorkflow) -> SecretFlows:
    """Returns the flows of the whole run, as a flow may pass from one file into another."""
    return _flows_of(loaded.graph.top)


def _secrecy(name: str, is_declared: bool, not_secrets: set[str]) -> Secrecy:
    if is_declared:
        return Secrecy.DECLARED
    if name in not_secrets:
        return Secrecy.NOTHING
    return secrecy_of(name)


def _plain_read(source: str) -> Read | None:
    """Returns the read of a template that only hands a value on, as `{{ (nodes.a.output | fromjson).token }}` does."""
    found = re.fullmatch(_PLAIN_READ, re.sub(_KEEPS_THE_VALUE, "", source))
    if not found:
        return None
    keys = tuple("".join(parts) for parts in re.findall(r"""'([^']*)'|"([^"]*)"|([\w-]+)""", found[1]))
    # Without their spaces, the words of `a.b if c` would read as one key.
    words = re.findall(r"[\w-]+", source)
    if not all(key in words for key in keys):
        return None
    return keys


def _without_index(keys: list[str]) -> list[str]:
    if keys and (keys[0].isdecimal() or keys[0] == "*"):
        return keys[1:]
    return keys

"""For `--dry-run`: where each setting of a node came from, unless the node or sandrun itself gave it."""

from collections.abc import Iterator

from sandrun.durations import format_duration
from sandrun.text import as_text
from sandrun.workflow.document import Location
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.options import Defaults, Overrides


def origins(node: GraphNode, loaded: LoadedWorkflow, flags: Overrides) -> Iterator[str]:
    spec, workflow, graph, top = node.spec, loaded.workflow, loaded.graph, loaded.graph.top
    for key in Defaults.keys() if spec.default_timeout else ():
        if (value := getattr(spec, key, None)) in (None, []):
            continue
        usual = workflow.defaults.first_agent if key == "agent" else getattr(workflow.defaults, key)
        if value == usual and (written := graph.open_template(("defaults", key))):
            shown = written
        elif key.endswith("timeout"):
            shown = "none" if value == float("inf") else format_duration(value)
        else:
            shown = as_text(value)
        if key != "timeout" and getattr(flags, key, None) is not None:
            yield f"{key} {shown}, from --{key.replace('_', '-')}"
        elif value == usual and not graph.document.has((*node.location, key)):
            yield f"{key} {shown}, from {graph.place(('defaults', key))}"
        elif key == "args" and usual and value != usual and value[: len(usual)] == usual:
            yield f"args {as_text(usual)}, from {graph.place(('defaults', key))}"
    locations: list[Location] = [(key, name) for key in ("providers", "limits") for name in node.providers]
    locations += [("budget",)] * spec.calls_agent
    locations += [("sandbox",)] * (spec.starts_program and node.sandbox is top.workflow.sandbox)
    for location in locations:
        holder = graph if location[0] == "providers" else top
        if location in holder.document.borrowed:
            yield f"{'.'.join(map(str, location))}, from {holder.place(location)}"

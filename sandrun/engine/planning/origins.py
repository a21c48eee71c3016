"""For `--dry-run`: where each setting of a node came from, unless the node or sandrun itself gave it."""

from collections.abc import Iterator

from sandrun.durations import format_duration
from sandrun.text import as_text
from sandrun.workflow.document import Location
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.options import Defaults, Overrides


def origins(node: GraphNode, loaded: LoadedWorkflow, flags: Overrides) -> Iterator[str]:
    spec, workflow, document = node.spec, loaded.workflow, loaded.document

    def at(location: Location) -> str:
        problem = document.problem(location, "")
        return f"{problem.file}:{problem.line}"

    for key in Defaults.keys() if spec.default_timeout else ():
        if (value := getattr(spec, key, None)) in (None, []):
            continue
        usual = workflow.defaults.first_agent if key == "agent" else getattr(workflow.defaults, key)
        if key.endswith("timeout"):
            shown = "none" if value == float("inf") else format_duration(value)
        else:
            shown = as_text(value)
        if key != "timeout" and getattr(flags, key, None) is not None:
            yield f"{key} {shown}, from --{key.replace('_', '-')}"
        elif value == usual and not document.has((*node.location, key)):
            yield f"{key} {shown}, from {at(('defaults', key))}"
    locations: list[Location] = [(key, name) for key in ("providers", "limits") for name in node.providers]
    locations += [("budget",)] * spec.calls_agent
    locations += [("sandbox",)] * (spec.starts_program and node.sandbox is workflow.sandbox)
    for location in locations:
        if location in document.borrowed:
            yield f"{'.'.join(map(str, location))}, from {at(location)}"

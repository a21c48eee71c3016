"""From a path to a workflow with its files read, its settings filled in and its problems noted."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from sandrun import limits
from sandrun.errors import Problem, WorkflowError
from sandrun.light_dataclasses import light_dataclass
from sandrun.text import canonical_path, parse_json, read_text_file
from sandrun.workflow.checks import node_problems
from sandrun.workflow.document import Document, as_data
from sandrun.workflow.fields import NO_RETRIES
from sandrun.workflow.graph import Graph, GraphNode
from sandrun.workflow.inputs import settle_declaration
from sandrun.workflow.models import BaseNode, Workflow
from sandrun.workflow.options import Overrides
from sandrun.workflow.reads import ReadChecker
from sandrun.workflow.settings import apply_settings
from sandrun.workflow.templates import Templates, is_template

_WANTED = {
    "string_type": "text; quote a value that starts with [ or {, or that holds `: `",
    "dict_type": "a mapping",
    "model_type": "a mapping",
    "list_type": "a list, such as [a, b]",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "float_parsing": "a number",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "too_short": "at least one entry",
}


@light_dataclass
class LoadedWorkflow:
    """One workflow file, with ids, inputs, defaults and templates of its own."""

    path: Path
    document: Document
    workflow: Workflow
    graph: Graph
    templates: Templates
    files: list[Path]
    """The workflow and its prompts."""

    @property
    def name(self) -> str:
        return self.workflow.name or self.path.stem

    def source_of(self, node: GraphNode) -> str:
        return f"{self.document.file}:{self.document.position(node.location)[0]}"


@light_dataclass
class _ValidationContext:
    document: Document
    kinds: Mapping[str, type[BaseNode]]


def load_workflow(file: Path, flags: Overrides, kinds: Mapping[str, type[BaseNode]]) -> LoadedWorkflow:
    """Raises WorkflowError for a file of the wrong shape. Other problems gather in `document`, to be shown together."""
    try:
        document = Document(read_text_file(file, limits.FILE_BYTES), str(file))
    except ValueError as error:
        raise WorkflowError(f"{file} {error}") from None
    workflow = _validate_shape(document, kinds)
    graph = Graph(workflow, document)
    apply_settings(workflow, graph, flags)
    templates = Templates([*graph.nodes, *workflow.inputs])
    loaded = LoadedWorkflow(path := canonical_path(file), document, workflow, graph, templates, [path])
    for name, declared in workflow.inputs.items():
        try:
            settle_declaration(declared)
        except ValueError as error:
            document.report(("inputs", name), f"the default or a choice of `{name}`: {error}")
    for node in graph.nodes.values():
        _read_files(node, file.parent, loaded)
        for location, message in node_problems(node):
            document.report((*node.location, *location), message)
    ReadChecker(workflow, graph, templates, document).check()
    return loaded


def _validate_shape(document: Document, kinds: Mapping[str, type[BaseNode]]) -> Workflow:
    if not isinstance(document.root, dict):
        raise WorkflowError(Problem("a workflow is a mapping with a `nodes` key", document.file, 1, 1))
    if _count_nodes(document.root) > limits.NODES:
        raise WorkflowError(document.problem(("nodes",), f"the file passes the limit of {limits.NODES:,} nodes"))
    try:
        return Workflow.model_validate(document.root, context=_ValidationContext(document, kinds))
    except ValidationError as invalid:
        for error in invalid.errors(include_url=False):
            # A key without a value has been reported as that.
            if error["input"] is not None or error["type"] == "no_kind" or not document.problems:
                document.report(error["loc"], _explain(error))
        raise document.refusal() from None


def _count_nodes(holder: Any) -> int:
    if not isinstance(holder, dict):
        return 0
    blocks = [block for key in ("nodes", "finally", "branch") if isinstance(block := holder.get(key), dict)]
    return _count_nodes(holder.get("on_error")) + sum(1 + _count_nodes(n) for block in blocks for n in block.values())


def _explain(error: ErrorDetails) -> str:
    keys = [step for step in error["loc"] if isinstance(step, str) and not step.startswith(("<", "["))]
    key = keys[-1] if keys else "workflow"
    match error["type"]:
        case "missing":
            return f"`{key}` is missing; add it"
        case "literal_error" if key == "on_error":
            if "retr" in str(error["input"]):
                return f"`on_error`: {NO_RETRIES}"
            return "`on_error` takes stop, continue, {fallback: VALUE} or {branch: NODES, then: recover or stop}"
        case kind if kind in _WANTED:
            return f"`{key}` takes {_WANTED[kind]}"
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"`{key}`: {reason}"


def _read_files(node: GraphNode, folder: Path, loaded: LoadedWorkflow) -> None:
    spec, document = node.spec, loaded.document

    def read(key: str, name: str) -> str | None:
        loaded.files.append(loaded.path.parent / name)
        try:
            return _read_beside(folder, name).replace("\r\n", "\n").replace("\r", "\n")
        except ValueError as error:
            document.report((*node.location, key), str(error))
        return None

    spec.read_files(read)
    if spec.output_schema is not None:
        from sandrun.workflow.schemas import check_schema

        try:
            if isinstance(name := spec.output_schema, str):
                spec.output_schema = _parse_schema_file(name, _read_beside(folder, name))
            check_schema(spec.output_schema)
        except ValueError as error:
            document.report((*node.location, "output_schema"), f"`output_schema`: {error}")


def _read_beside(folder: Path, name: str) -> str:
    if is_template(name):
        raise ValueError(f"{name}: a file's name is not a template; choose between nodes with `when`")
    try:
        text = read_text_file(folder / name, limits.FILE_BYTES)
    except ValueError as error:
        raise ValueError(f"{folder / name} {error} (the path is relative to the workflow file)") from None
    if not text.strip():
        raise ValueError(f"{folder / name} is empty")
    return text


def _parse_schema_file(name: str, text: str) -> Any:
    if name.endswith(".json"):
        try:
            return parse_json(text)
        except ValueError as error:
            raise ValueError(f"{name} is not JSON: {error}") from None
    try:
        document = Document(text, name)
        if document.problems:
            raise document.refusal()
    except WorkflowError as error:
        raise ValueError(str(error)) from None
    return as_data(document.root)

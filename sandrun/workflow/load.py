"""From a path to a workflow with its files read, its settings filled in and its problems noted."""

from collections.abc import Callable, Mapping
from dataclasses import field
from functools import cache
from pathlib import Path
from typing import Any

from sandrun import limits
from sandrun.errors import Problem, WorkflowError
from sandrun.light_dataclasses import light_dataclass
from sandrun.text import canonical_path, parse_json, read_text_file
from sandrun.workflow.checks import node_problems
from sandrun.workflow.document import Document, as_data
from sandrun.workflow.graph import Graph, GraphNode
from sandrun.workflow.input_keys import InputKeys
from sandrun.workflow.inputs import settle_declaration
from sandrun.workflow.models import BaseNode, Workflow
from sandrun.workflow.options import Overrides, Settings
from sandrun.workflow.reads import ReadChecker
from sandrun.workflow.settings import apply_settings
from sandrun.workflow.settings_files import Layer, add_settings, find_settings
from sandrun.workflow.shapes import ValidationContext, validate_shape
from sandrun.workflow.templates import Templates, is_template

_UNKNOWN = object()


@light_dataclass
class LoadedWorkflow:
    """One workflow file, with ids, inputs, defaults and templates of its own."""

    path: Path
    document: Document
    workflow: Workflow
    graph: Graph
    templates: Templates
    files: list[Path]
    """The workflow, its settings and its prompts."""
    settings_folders: list[Path]
    """Where settings for it are, or would be, found."""
    loading: "_Loading"
    shaping_inputs: dict[str, Any] = field(default_factory=dict)
    """The inputs that keys such as `agent` and `repeat.max` read, with the values that were filled in."""

    @property
    def open_inputs(self) -> list[str]:
        """Those of `shaping_inputs` that have no value yet, so that stand-ins fill their keys."""
        return [name for name, value in self.shaping_inputs.items() if value is _UNKNOWN]

    def with_inputs(self, inputs: Mapping[str, Any]) -> "LoadedWorkflow":
        """Raises WorkflowError if a value does not suit the key that reads it."""
        is_same = all(inputs.get(name, _UNKNOWN) == value for name, value in self.shaping_inputs.items())
        return self if is_same else _load(self.loading, inputs)

    @property
    def name(self) -> str:
        return self.workflow.name or self.path.stem

    def source_of(self, node: GraphNode) -> str:
        return f"{self.document.file}:{self.document.position(node.location)[0]}"


@light_dataclass
class _Loading:
    """What stays the same when a file is loaded again for other inputs."""

    file: Path
    flags: Overrides
    kinds: Mapping[str, type[BaseNode]]
    check: Callable[[LoadedWorkflow], None]
    read: Callable[[Path, int], str]
    """Reads each file once, so that an edit during the run changes nothing."""
    settings: tuple[list[Path], list[Path]]


def load_workflow(
    file: Path, flags: Overrides, kinds: Mapping[str, type[BaseNode]], check: Callable[[LoadedWorkflow], None]
) -> LoadedWorkflow:
    """Raises WorkflowError with every problem found. `check` reports further ones to the document."""
    loading = _Loading(file, flags, kinds, check, cache(read_text_file), find_settings(canonical_path(file)))
    loaded = _load(loading, {})
    defaults = {name: each.default for name, each in loaded.workflow.inputs.items() if each.default is not None}
    return loaded.with_inputs(defaults)


def _read_document(file: Path, loading: _Loading) -> Document:
    try:
        return Document(loading.read(file, limits.FILE_BYTES), str(file))
    except ValueError as error:
        raise WorkflowError(f"{file} {error}") from None


def _read_settings(file: Path, loading: _Loading) -> Layer:
    document = _read_document(
        file.relative_to(here) if file.is_relative_to(here := Path().resolve()) else file, loading
    )
    document.root = {} if document.root is None else document.root
    if not isinstance(document.root, dict):
        raise WorkflowError(document.problem((), f"settings are a mapping with the keys {', '.join(Settings.keys())}"))
    settings = validate_shape(Settings, ValidationContext(document))
    if document.problems:
        raise document.refusal()
    return settings, document


def _load(loading: _Loading, inputs: Mapping[str, Any]) -> LoadedWorkflow:
    file, flags, (settings_files, settings_folders) = loading.file, loading.flags, loading.settings
    document = _read_document(file, loading)
    workflow, input_keys = _validate_shape(document, loading.kinds, inputs)
    if settings_files:
        add_settings([(workflow, document), *(_read_settings(each, loading) for each in settings_files)])
    graph = Graph(workflow, document)
    apply_settings(workflow, graph, flags)
    templates = Templates([*graph.nodes, *workflow.inputs])
    files = [path := canonical_path(file), *settings_files]
    loaded = LoadedWorkflow(path, document, workflow, graph, templates, files, settings_folders, loading)
    loaded.shaping_inputs.update({name: inputs.get(name, _UNKNOWN) for name in sorted(input_keys.read)})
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
    loading.check(loaded)
    if document.problems:
        raise document.refusal()
    return loaded


def _validate_shape(
    document: Document, kinds: Mapping[str, type[BaseNode]], inputs: Mapping[str, Any]
) -> tuple[Workflow, InputKeys]:
    if not isinstance(document.root, dict):
        raise WorkflowError(Problem("a workflow is a mapping with a `nodes` key", document.file, 1, 1))
    if _count_nodes(document.root) > limits.NODES:
        raise WorkflowError(document.problem(("nodes",), f"the file passes the limit of {limits.NODES:,} nodes"))
    declared = document.root.get("inputs")
    input_keys = InputKeys(list(declared) if isinstance(declared, dict) else [], inputs)
    return validate_shape(Workflow, ValidationContext(document, kinds, input_keys)), input_keys


def _count_nodes(holder: Any) -> int:
    if not isinstance(holder, dict):
        return 0
    blocks = [block for key in ("nodes", "finally", "branch") if isinstance(block := holder.get(key), dict)]
    return _count_nodes(holder.get("on_error")) + sum(1 + _count_nodes(n) for block in blocks for n in block.values())


def _read_files(node: GraphNode, folder: Path, loaded: LoadedWorkflow) -> None:
    spec, document = node.spec, loaded.document

    def read(key: str, name: str) -> str | None:
        loaded.files.append(loaded.path.parent / name)
        try:
            return _read_beside(folder, name, loaded).replace("\r\n", "\n").replace("\r", "\n")
        except ValueError as error:
            document.report((*node.location, key), str(error))
        return None

    spec.read_files(read)
    if spec.output_schema is not None:
        from sandrun.workflow.schemas import check_schema

        try:
            if isinstance(name := spec.output_schema, str):
                spec.output_schema = _parse_schema_file(name, _read_beside(folder, name, loaded))
            check_schema(spec.output_schema)
        except ValueError as error:
            document.report((*node.location, "output_schema"), f"`output_schema`: {error}")


def _read_beside(folder: Path, name: str, loaded: LoadedWorkflow) -> str:
    if is_template(name):
        raise ValueError(f"{name}: a file's name is not a template; choose between nodes with `when`")
    try:
        text = loaded.loading.read(folder / name, limits.FILE_BYTES)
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

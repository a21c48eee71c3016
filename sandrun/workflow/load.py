"""From a path to a workflow with its files read, its settings filled in and its problems noted."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import field, replace
from functools import cache
from pathlib import Path
from typing import Any

from sandrun import limits
from sandrun.errors import Problem, WorkflowError
from sandrun.light_dataclasses import light_dataclass
from sandrun.text import canonical_path, parse_json, read_text_file
from sandrun.workflow.checks import node_problems
from sandrun.workflow.document import Document, as_data, as_yaml
from sandrun.workflow.graph import Graph, GraphNode
from sandrun.workflow.includes import Includes
from sandrun.workflow.input_keys import InputKeys
from sandrun.workflow.inputs import settle_declaration
from sandrun.workflow.models import BaseNode, UsesNode, Workflow
from sandrun.workflow.options import Overrides, Settings
from sandrun.workflow.reads import ReadChecker
from sandrun.workflow.settings import apply_settings
from sandrun.workflow.settings_files import FoundSettings, Layer, add_settings, find_settings
from sandrun.workflow.shapes import ValidationContext, validate_shape
from sandrun.workflow.size import Size
from sandrun.workflow.templates import Templates, is_template
from sandrun.workflow.uses import (
    check_use,
    drop_run_settings,
    inherit_from_run,
    inputs_passed_to,
    known_inputs,
    settle_arguments,
    used_file_problems,
)

INLINE_FILE = Path("<command-line>")
"""Names a workflow that has no file. It lies in the working directory, and so gets that project's settings."""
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
    """The workflow, its settings, prompts and schemas, and the same of the files that it uses."""
    settings_folders: list[Path]
    """Where settings for it are, or would be, found."""
    loading: "_Loading"
    shaping_inputs: dict[str, Any] = field(default_factory=dict)
    """The inputs that keys such as `agent` and `repeat.max` read, with the values that were filled in."""
    used: dict[str, "LoadedWorkflow"] = field(default_factory=dict)
    """By the id that this file gives the `uses` node."""
    warnings: list[Problem] = field(default_factory=list)
    _variants: dict[str, "LoadedWorkflow"] = field(default_factory=dict)

    @property
    def open_inputs(self) -> list[str]:
        """The `shaping_inputs` that have no value yet, so that stand-ins fill their keys; or a used file's."""
        where = f" of {self.document.file}" if self.loading.caller else ""
        own = [name + where for name, value in self.shaping_inputs.items() if value is _UNKNOWN]
        return own or list(dict.fromkeys(name for each in self.used.values() for name in each.open_inputs))

    def with_inputs(self, inputs: Mapping[str, Any]) -> "LoadedWorkflow":
        """Raises WorkflowError if a value does not suit the key that reads it."""
        wanted = {name: inputs.get(name, _UNKNOWN) for name in self.shaping_inputs}
        if wanted == self.shaping_inputs:
            return self
        if (key := repr(wanted)) not in self._variants:
            self._variants[key] = _load(self.loading, inputs, Size())
        return self._variants[key]

    def walk(self) -> Iterator["LoadedWorkflow"]:
        """Itself and each use of a file, directly or not."""
        yield self
        for each in self.used.values():
            yield from each.walk()

    @property
    def inline(self) -> dict[str, Any] | None:
        """The workflow itself, if it was given as data. No file is then at its `path`."""
        return self.loading.inline

    @property
    def name(self) -> str:
        return self.workflow.name or self.path.stem

    def source_of(self, node: GraphNode) -> str:
        return node.graph.place(node.location)


@light_dataclass
class _Loading:
    """What stays the same when a file is loaded again for other inputs."""

    file: Path
    flags: Overrides
    kinds: Mapping[str, type[BaseNode]]
    check: Callable[[LoadedWorkflow], None]
    read: Callable[[Path, int], str]
    """Reads each file once, so that an edit during the run changes nothing."""
    find_settings: Callable[[Path], FoundSettings]
    inline: dict[str, Any] | None = None
    caller: GraphNode | None = None
    """The node that uses the file."""


def load_workflow(
    file: Path,
    flags: Overrides,
    kinds: Mapping[str, type[BaseNode]],
    check: Callable[[LoadedWorkflow], None],
    inline: dict[str, Any] | None = None,
) -> LoadedWorkflow:
    """Raises WorkflowError with every problem found. `check` reports further ones to the document.

    `inline` takes the place of the file's content. `file` then only names it, and says where its settings are.
    """
    loading = _Loading(file, flags, kinds, check, cache(read_text_file), cache(find_settings), inline)
    loaded = _load(loading, {}, Size())
    defaults = {name: each.default for name, each in loaded.workflow.inputs.items() if each.default is not None}
    return loaded.with_inputs(defaults)


def _read_document(file: Path, loading: _Loading) -> Document:
    try:
        return Document(loading.read(file, limits.FILE_BYTES), str(file))
    except ValueError as error:
        raise WorkflowError(f"{file} {error}") from None


def _read_settings(file: Path, loading: _Loading, *, only_sandbox: bool) -> Layer:
    document = _read_document(
        file.relative_to(here) if file.is_relative_to(here := Path().resolve()) else file, loading
    )
    document.root = {} if document.root is None else document.root
    if not isinstance(document.root, dict):
        raise WorkflowError(document.problem((), f"settings are a mapping with the keys {', '.join(Settings.keys())}"))
    settings = validate_shape(Settings, ValidationContext(document))
    if document.problems:
        raise document.refusal()
    return Settings.model_construct(sandbox=settings.sandbox) if only_sandbox else settings, document


def _load(loading: _Loading, inputs: Mapping[str, Any], size: Size, *, of_caller: bool = False) -> LoadedWorkflow:
    """`inputs` are those known by now: the file's own, or with `of_caller` those of the file that uses it."""
    file, flags, caller = loading.file, loading.flags, loading.caller
    if loading.inline:
        document, own_files = Document(as_yaml(loading.inline), file.name), []
    else:
        document, own_files = _read_document(file, loading), [canonical_path(file)]
    size.add(document)
    workflow, input_keys = _validate_shape(document, loading.kinds, {} if of_caller else inputs)
    if caller and of_caller:
        inputs = known_inputs(caller, workflow.inputs, inputs)
        if input_keys.read & inputs.keys():
            workflow, input_keys = _validate_shape(document, loading.kinds, inputs)
    found = loading.find_settings(path := canonical_path(file))
    layers = [_read_settings(each, loading, only_sandbox=each == found.of_outer_project) for each in found.files]
    for _, settings_document in layers if caller else ():
        size.add_values(settings_document, document)
    warnings = drop_run_settings(layers, caller) if caller else []
    if layers:
        add_settings([(workflow, document), *layers])
    graph = Graph(workflow, document, caller)
    apply_settings(workflow, graph, flags)
    files = [*own_files, *found.files]
    loaded = LoadedWorkflow(path, document, workflow, graph, graph.templates, files, [*found.folders], loading)
    loaded.warnings.extend(warnings)
    shaping = input_keys.read
    graph.has_stand_ins = not shaping <= inputs.keys()
    if caller:
        inherit_from_run(graph, flags)
        for location, message in used_file_problems(graph, flags):
            document.report(location, message)
    for node in graph.named.values():
        _read_files(node, file.parent, loaded, size)
        if isinstance(node.spec, UsesNode) and (used := _load_used(node, node.spec, loaded, inputs, size)):
            shaping |= inputs_passed_to(node, used.shaping_inputs) & workflow.inputs.keys()
    loaded.shaping_inputs.update({name: inputs.get(name, _UNKNOWN) for name in sorted(shaping)})
    for node in graph.named.values():
        for location, message in node_problems(node):
            document.report((*node.location, *location), message)
    ReadChecker(workflow, graph, graph.templates, document).check()
    loading.check(loaded)
    if document.problems:
        raise document.refusal()
    return loaded


def _load_used(
    node: GraphNode, spec: UsesNode, outer: LoadedWorkflow, inputs: Mapping[str, Any], size: Size
) -> LoadedWorkflow | None:
    document, folder = outer.document, outer.loading.file.parent
    try:
        check_use(node, spec.uses, file := folder / spec.uses)
        _read_beside(folder, spec.uses, outer)
    except ValueError as error:
        document.report((*node.location, "uses"), str(error))
        return None
    try:
        used = outer.used[node.name] = _load(
            replace(outer.loading, file=file, inline=None, caller=node), inputs, size, of_caller=True
        )
    except WorkflowError as error:
        document.report((*node.location, "uses"), f"`{node.name}` uses {spec.uses} here")
        raise WorkflowError(str(error), str(document.refusal())) from None
    node.blocks = {"nodes": [used.graph.root], **node.blocks}
    outer.files[:] = dict.fromkeys([*outer.files, outer.path.parent / spec.uses, *used.files])
    outer.settings_folders[:] = dict.fromkeys([*outer.settings_folders, *used.settings_folders])
    for location, message in settle_arguments(node, spec, used.graph):
        document.report((*node.location, *location), message)
    return used


def _validate_shape(
    document: Document, kinds: Mapping[str, type[BaseNode]], inputs: Mapping[str, Any]
) -> tuple[Workflow, InputKeys]:
    if not isinstance(document.root, dict):
        raise WorkflowError(Problem("a workflow is a mapping with a `nodes` key", document.file, 1, 1))
    declared = document.root.get("inputs")
    input_keys = InputKeys(list(declared) if isinstance(declared, dict) else [], inputs)
    workflow = validate_shape(Workflow, ValidationContext(document, kinds, input_keys))
    for name, each in workflow.inputs.items():
        try:
            settle_declaration(each)
        except ValueError as error:
            document.report(("inputs", name), f"the default or a choice of `{name}`: {error}")
    return workflow, input_keys


def _read_files(node: GraphNode, folder: Path, loaded: LoadedWorkflow, size: Size) -> None:
    spec, document = node.spec, loaded.document

    def read_text(file: Path) -> str:
        return loaded.loading.read(file, limits.FILE_BYTES).replace("\r\n", "\n").replace("\r", "\n")

    def read(key: str, name: str) -> str | None:
        try:
            _read_beside(folder, name, loaded)
            includes = Includes(folder / name, read_text, loaded.templates)
            text = includes.expand([Path(node.graph.top.document.file), loaded.path])
        except ValueError as error:
            document.report((*node.location, key), str(error))
            return None
        loaded.files.extend([loaded.path.parent / name, *includes.texts])
        if includes.texts or loaded.loading.caller:
            size.add_text(max(len(text), includes.characters), document, (*node.location, key))
        return text

    spec.read_files(read)
    if spec.output_schema is not None:
        from sandrun.workflow.schemas import check_schema

        try:
            if isinstance(name := spec.output_schema, str):
                text = _read_beside(folder, name, loaded)
                loaded.files.append(loaded.path.parent / name)
                if loaded.loading.caller:
                    size.add_text(len(text), document, (*node.location, "output_schema"))
                spec.output_schema = _parse_schema_file(name, text)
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

"""Loads a workflow: reads its files, fills in its settings, and reports all of its problems at once.

A file that it `uses` is loaded in the same way, once for each use. Some keys, such as `agent` and `repeat.max`, can
read inputs. Until those are known the keys hold placeholders, and `with_inputs` then loads the file again.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from sandrun import limits
from sandrun.errors import Problem, WorkflowError
from sandrun.text import canonical_path, parse_json, read_text_file
from sandrun.workflow.checks import ReadChecker, node_problems
from sandrun.workflow.document import Document, Location, as_data, as_yaml
from sandrun.workflow.fields import InputKeys, ValidationContext, validate_shape
from sandrun.workflow.graph import Graph, GraphNode
from sandrun.workflow.inputs import convert_declaration
from sandrun.workflow.models import BaseNode, UsesNode, Workflow
from sandrun.workflow.options import Overrides, Settings
from sandrun.workflow.settings import FoundSettings, Layer, add_settings, apply_settings, find_settings
from sandrun.workflow.templates import Templates, is_template
from sandrun.workflow.uses import (
    check_use,
    convert_arguments,
    drop_run_settings,
    inherit_from_run,
    inputs_passed_to,
    known_inputs,
    used_file_problems,
)

INLINE_FILE = Path("<command-line>")
"""Names a workflow that has no file. It lies in the working directory, and so gets that project's settings."""
_UNKNOWN = object()


@dataclass(eq=False, repr=False)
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
    """The folders in which settings for it are, or would be, found."""
    loading: "_Loading"
    shaping_inputs: dict[str, Any] = field(default_factory=dict)
    """The inputs that keys such as `agent` and `repeat.max` read, with the values that were filled in."""
    used: dict[str, "LoadedWorkflow"] = field(default_factory=dict)
    """The files that it uses, by the id that this file gives the `uses` node."""
    warnings: list[Problem] = field(default_factory=list)
    _variants: dict[str, "LoadedWorkflow"] = field(default_factory=dict)

    @property
    def open_inputs(self) -> list[str]:
        """The `shaping_inputs` that have no value yet. If this file has none, they are those of the files it uses."""
        names = [name for name, value in self.shaping_inputs.items() if value is _UNKNOWN]
        if not names:
            for used in self.used.values():
                names += used.open_inputs
            return list(dict.fromkeys(names))
        if self.loading.caller:
            return [f"{name} of {self.document.file}" for name in names]
        return names

    def with_inputs(self, inputs: Mapping[str, Any]) -> "LoadedWorkflow":
        """Returns the workflow as these inputs shape it. Raises WorkflowError if a value does not suit its key."""
        wanted = {name: inputs.get(name, _UNKNOWN) for name in self.shaping_inputs}
        if wanted == self.shaping_inputs:
            return self
        key = repr(wanted)
        if key not in self._variants:
            self._variants[key] = _load(self.loading, inputs, _Size())
        return self._variants[key]

    def walk(self) -> Iterator["LoadedWorkflow"]:
        """Yields this workflow, and each use of a file, directly or not."""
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


class _Loading(NamedTuple):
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


class _Size:
    """Counts a workflow against the limits, and raises WorkflowError past one.

    A file counts once for each use, so nesting cannot multiply the cost.
    """

    def __init__(self) -> None:
        self.files = 0
        self.nodes = 0
        self.values = 0
        self.characters = 0

    def add_file(self, document: Document) -> None:
        self.files += 1
        self.nodes += _count_nodes(document.root)
        self.add_values(document, document)

    def add_values(self, counted: Document, document: Document) -> None:
        """Adds the size of `counted`, which is the workflow file `document` or a settings file read for it."""
        self.values += counted.values
        self.characters += counted.characters
        if self.nodes > limits.NODES:
            limit = f"{limits.NODES:,} nodes"
        elif self.files - 1 > limits.USES:
            limit = f"{limits.USES:,} `uses`"
        elif self.values > limits.YAML_VALUES or self.characters > limits.YAML_CHARACTERS:
            limit = f"{limits.YAML_VALUES:,} values or {limits.in_mib(limits.YAML_CHARACTERS)} of text"
        else:
            return
        if counted is not document:
            what = f"with {counted.file} counted for each use of a file, the workflow"
        elif self.files > 1:
            what = "with each use of a file counted, the workflow"
        else:
            what = "the file"
        raise WorkflowError(document.problem(("nodes",), f"{what} passes the limit of {limit}"))

    def add_text(self, characters: int, document: Document, location: Location) -> None:
        """Counts a prompt or a schema that is put together or parsed anew for each use."""
        self.characters += characters
        if self.characters > limits.YAML_CHARACTERS:
            limit = f"the limit of {limits.in_mib(limits.YAML_CHARACTERS)} of text"
            message = f"with each use and each include counted, the workflow passes {limit}"
            raise WorkflowError(document.problem(location, message))


def _count_nodes(holder: Any) -> int:
    if not isinstance(holder, dict):
        return 0
    count = _count_nodes(holder.get("on_error"))
    for key in ("nodes", "finally", "branch"):
        block = holder.get(key)
        if isinstance(block, dict):
            count += len(block) + sum(map(_count_nodes, block.values()))
    return count


def load_workflow(
    file: Path,
    flags: Overrides,
    kinds: Mapping[str, type[BaseNode]],
    check: Callable[[LoadedWorkflow], None],
    inline: dict[str, Any] | None = None,
) -> LoadedWorkflow:
    """Loads a workflow and the files that it uses, or raises WorkflowError with every problem found.

    `check` is called with each loaded file, and reports further problems to its document.
    `inline` takes the place of the file's content. `file` then only names it, and says where its settings are.
    """
    loading = _Loading(file, flags, kinds, check, cache(read_text_file), cache(find_settings), inline)
    loaded = _load(loading, {}, _Size())
    defaults = {name: each.default for name, each in loaded.workflow.inputs.items() if each.default is not None}
    return loaded.with_inputs(defaults)


def _load(loading: _Loading, inputs: Mapping[str, Any], size: _Size, *, of_caller: bool = False) -> LoadedWorkflow:
    """Loads and checks one file, with the files that it uses.

    `inputs` are those known by now: the file's own, or with `of_caller` those of the file that uses it.
    """
    caller = loading.caller
    path = canonical_path(loading.file)
    if loading.inline:
        document = Document(as_yaml(loading.inline), loading.file.name)
        files = []
    else:
        document = _read_document(loading.file, loading)
        files = [path]
    size.add_file(document)

    workflow, input_keys = _validate_shape(document, loading.kinds, {} if of_caller else inputs)
    if caller and of_caller:
        # Only now is it known which inputs the file declares, and so what the caller's `with` gives it.
        inputs = known_inputs(caller, workflow.inputs, inputs)
        if input_keys.read & inputs.keys():
            workflow, input_keys = _validate_shape(document, loading.kinds, inputs)

    found = loading.find_settings(path)
    warnings = _add_settings_files(workflow, document, found, loading, size)
    graph = Graph(workflow, document, caller)
    graph.has_placeholders = not input_keys.read <= inputs.keys()
    apply_settings(graph, loading.flags)
    if caller:
        inherit_from_run(graph, loading.flags)
        for location, message in used_file_problems(graph, loading.flags):
            document.report(location, message)

    files += found.files
    loaded = LoadedWorkflow(path, document, workflow, graph, graph.templates, files, list(found.folders), loading)
    loaded.warnings.extend(warnings)
    shaping = set(input_keys.read)
    for node in graph.named.values():
        _read_prompt_files(node, loaded, size)
        _read_output_schema(node, loaded, size)
        if isinstance(node.spec, UsesNode):
            used = _load_used(node, node.spec, loaded, inputs, size)
            if used:
                shaping |= inputs_passed_to(node, used.shaping_inputs) & workflow.inputs.keys()
    loaded.shaping_inputs.update({name: inputs.get(name, _UNKNOWN) for name in sorted(shaping)})
    _check(loaded)
    return loaded


def _check(loaded: LoadedWorkflow) -> None:
    document = loaded.document
    for node in loaded.graph.named.values():
        for location, message in node_problems(node):
            document.report((*node.location, *location), message)
    ReadChecker(loaded.graph).check()
    loaded.loading.check(loaded)
    if document.problems:
        raise document.refusal()


def _read_document(file: Path, loading: _Loading) -> Document:
    try:
        return Document(loading.read(file, limits.FILE_BYTES), str(file))
    except ValueError as error:
        raise WorkflowError(f"{file} {error}") from None


def _add_settings_files(
    workflow: Workflow, document: Document, found: FoundSettings, loading: _Loading, size: _Size
) -> list[Problem]:
    """Adds the found settings to the workflow. Returns warnings about those that do not hold for a used file."""
    layers = [_read_settings(each, loading, only_sandbox=each == found.of_outer_project) for each in found.files]
    warnings = []
    if loading.caller:
        for _, settings_document in layers:
            size.add_values(settings_document, document)
        warnings = drop_run_settings(layers, loading.caller)
    if layers:
        add_settings([(workflow, document), *layers])
    return warnings


def _read_settings(file: Path, loading: _Loading, *, only_sandbox: bool) -> Layer:
    here = Path().resolve()
    if file.is_relative_to(here):
        file = file.relative_to(here)  # Messages show this name.
    document = _read_document(file, loading)
    if document.root is None:
        document.root = {}
    if not isinstance(document.root, dict):
        raise WorkflowError(document.problem((), f"settings are a mapping with the keys {', '.join(Settings.keys())}"))
    settings = validate_shape(Settings, ValidationContext(document))
    if document.problems:
        raise document.refusal()
    if only_sandbox:
        settings = Settings.model_construct(sandbox=settings.sandbox)
    return settings, document


def _load_used(
    node: GraphNode, spec: UsesNode, outer: LoadedWorkflow, inputs: Mapping[str, Any], size: _Size
) -> LoadedWorkflow | None:
    """Loads the file that `node` uses, and puts its root into the node. Returns None if it cannot be read."""
    document = outer.document
    file = outer.loading.file.parent / spec.uses
    try:
        check_use(node, spec.uses, file)
        _read_beside(spec.uses, outer)
    except ValueError as error:
        document.report((*node.location, "uses"), str(error))
        return None
    try:
        used = _load(outer.loading._replace(file=file, inline=None, caller=node), inputs, size, of_caller=True)
    except WorkflowError as error:
        document.report((*node.location, "uses"), f"`{node.name}` uses {spec.uses} here")
        raise WorkflowError(str(error), str(document.refusal())) from None
    outer.used[node.name] = used
    node.blocks = {"nodes": [used.graph.root], **node.blocks}
    outer.files[:] = dict.fromkeys([*outer.files, outer.path.parent / spec.uses, *used.files])
    outer.settings_folders[:] = dict.fromkeys([*outer.settings_folders, *used.settings_folders])
    for location, message in convert_arguments(node, spec, used.graph):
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
            convert_declaration(each)
        except ValueError as error:
            document.report(("inputs", name), f"the default or a choice of `{name}`: {error}")
    return workflow, input_keys


def _read_prompt_files(node: GraphNode, loaded: LoadedWorkflow, size: _Size) -> None:
    def read_text(file: Path) -> str:
        return loaded.loading.read(file, limits.FILE_BYTES).replace("\r\n", "\n").replace("\r", "\n")

    def read(key: str, name: str) -> str | None:
        from sandrun.workflow.includes import Includes  # Only a workflow with a prompt file loads this.

        try:
            _read_beside(name, loaded)
            includes = Includes(loaded.loading.file.parent / name, read_text, loaded.templates)
            text = includes.expand([Path(node.graph.top.document.file), loaded.path])
        except ValueError as error:
            loaded.document.report((*node.location, key), str(error))
            return None
        loaded.files.extend([loaded.path.parent / name, *includes.texts])
        if includes.texts or loaded.loading.caller:
            size.add_text(max(len(text), includes.characters), loaded.document, (*node.location, key))
        return text

    node.spec.read_files(read)


def _read_output_schema(node: GraphNode, loaded: LoadedWorkflow, size: _Size) -> None:
    spec = node.spec
    if spec.output_schema is None:
        return
    from sandrun.workflow.schemas import check_schema  # jsonschema is slow to load.

    location = (*node.location, "output_schema")
    try:
        if isinstance(spec.output_schema, str):
            name = spec.output_schema
            text = _read_beside(name, loaded)
            loaded.files.append(loaded.path.parent / name)
            if loaded.loading.caller:
                size.add_text(len(text), loaded.document, location)
            spec.output_schema = _parse_schema_file(name, text)
        check_schema(spec.output_schema)
    except ValueError as error:
        loaded.document.report(location, f"`output_schema`: {error}")


def _read_beside(name: str, loaded: LoadedWorkflow) -> str:
    """Reads a file that the workflow names. Raises ValueError."""
    if is_template(name):
        raise ValueError(f"{name}: a file's name is not a template; choose between nodes with `when`")
    file = loaded.loading.file.parent / name
    try:
        text = loaded.loading.read(file, limits.FILE_BYTES)
    except ValueError as error:
        raise ValueError(f"{file} {error} (the path is relative to the workflow file)") from None
    if not text.strip():
        raise ValueError(f"{file} is empty")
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

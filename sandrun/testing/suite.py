"""From paths to test files, each read and checked against its workflow before any of its cases runs."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

from sandrun import limits
from sandrun.engine.planning.preflight import load_checked
from sandrun.errors import InputError, UsageError, WorkflowError
from sandrun.execution_id import ExecutionId
from sandrun.testing.models import Case, CaseFile
from sandrun.testing.names import name_of_call, name_problem
from sandrun.testing.stubs import needs_stub, stub_problems, why_no_stub
from sandrun.text import as_text, read_text_file
from sandrun.workflow.checks import Problems
from sandrun.workflow.document import Document, Location, as_data
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.inputs import resolve_inputs
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.options import Overrides
from sandrun.workflow.shapes import ValidationContext, validate_shape

TEST_ENDINGS = (".test.yaml", ".test.yml")


def find_test_files(paths: Sequence[Path]) -> list[Path]:
    """A path is a test file, a workflow with one beside it, or a folder to search."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise UsageError(f"there is no file or folder {path}")
        beside = (
            [path] if path.name.endswith(TEST_ENDINGS) else [path.parent / (path.stem + end) for end in TEST_ENDINGS]
        )
        if not (files := sorted(_search(path)) if path.is_dir() else list(filter(Path.exists, beside))):
            what = f"NAME.test.yaml under {path}" if path.is_dir() else str(beside[0])
            raise UsageError(f"there is no {what}; `sandrun test --from-run RUN` prints one to start from")
        found |= {file.resolve(): file for file in files}
    return list(found.values())


def _search(folder: Path) -> Iterator[Path]:
    """Other programs' files are passed over: those in another checkout or a package, and those with no workflow."""
    for parent, folders, names in os.walk(folder):
        marks = (".git", "pyvenv.cfg")
        folders[:] = [
            name
            for name in folders
            if name not in (".git", "node_modules") and not any(Path(parent, name, mark).exists() for mark in marks)
        ]
        files = (Path(parent, name) for name in names if name.endswith(TEST_ENDINGS))
        yield from (file for file in files if _workflow_of(file).exists() or _has_cases(file))


def _has_cases(file: Path) -> bool:
    """Its workflow was renamed, which must not pass in silence. `docker-compose.test.yaml` is not ours."""
    try:
        return bool(re.search(r"""(?m)^\{?\s*["']?cases["']?\s*:""", read_text_file(file, limits.FILE_BYTES)))
    except ValueError:
        return True


def _workflow_of(file: Path) -> Path:
    name = file.name.rpartition(".test.")[0]
    choices = [file.parent / f"{name}{ending}" for ending in (file.suffix, ".yaml", ".yml")]
    return next(filter(Path.exists, choices), choices[0])


class Suite:
    """One test file. Raises WorkflowError with every problem found."""

    def __init__(self, file: Path) -> None:
        try:
            self.document = document = Document(read_text_file(file, limits.FILE_BYTES), str(file))
        except ValueError as error:
            raise WorkflowError(f"{file} {error}") from None
        if not isinstance(document.root, dict):
            raise WorkflowError(document.problem((), "a test file is a mapping with a `cases` key"))
        self.cases = validate_shape(CaseFile, ValidationContext(document)).cases
        if not (workflow := _workflow_of(file)).exists():
            document.report((), f"its workflow, {workflow}, does not exist")
            raise document.refusal()
        self._load = cache(partial(_load, workflow))
        for name, case in self.cases.items():
            for location, message in self._problems(case):
                document.report(("cases", name, *location), message)
        if document.problems:
            raise document.refusal()
        for case in self.cases.values():
            _name_the_calls(case, self.workflow_for(case).graph.nodes)

    def workflow_for(self, case: Case) -> LoadedWorkflow:
        return self._load(case.agent)

    def _problems(self, case: Case) -> Problems:
        try:
            loaded = self.workflow_for(case)
        except UsageError as error:
            yield ("agent",), str(error).removeprefix("--agent: ")
            return
        try:
            resolve_inputs(loaded.workflow.inputs, inputs_of(case, loaded), {})
        except InputError as error:
            yield ("inputs",), re.sub(r"pass -i \S+=VALUE", "add it to the case's `inputs`", str(error))
        yield from _node_problems(case, loaded.graph.nodes)


def _load(file: Path, agent: str | None) -> LoadedWorkflow:
    """A workflow that leaves its agent to --agent needs none here."""
    try:
        return load_checked(file, Overrides(agent=agent))
    except WorkflowError:
        nodes = load_checked(file, Overrides(agent=agent), is_to_run=False).graph.nodes.values()
        if not any(node.spec.calls_agent and not node.spec.provider for node in nodes):
            raise
    return load_checked(file, Overrides(agent="echo"))


def inputs_of(case: Case, loaded: LoadedWorkflow) -> dict[str, str]:
    """As -i would give them. Only a `json` input is read as YAML data."""

    def spelled(name: str, value: object) -> str:
        if (declared := loaded.workflow.inputs.get(name)) and declared.type == "json":
            return json.dumps(as_data(value))
        return as_text(as_data(value)) if isinstance(value, dict | list) else str(value or "")

    return {name: spelled(name, value) for name, value in case.inputs.items()}


def _name_the_calls(case: Case, nodes: dict[str, GraphNode]) -> None:
    case.stubs = {name_of_call(name, nodes): stubs for name, stubs in case.stubs.items()}
    case.real = [name_of_call(name, nodes) for name in case.real]


def _node_problems(case: Case, nodes: dict[str, GraphNode]) -> Problems:
    expect = case.expect
    named: list[tuple[Location, str]] = [(("real", index), name) for index, name in enumerate(case.real)]
    named += [(("stubs", name), name) for name in case.stubs]
    named += [(("expect", "nodes", name), name) for name in expect.nodes]
    named += [(("expect", "prompts", name), name) for name in expect.prompts]
    if expect.error and expect.error.node:
        named.append((("expect", "error", "node"), expect.error.node))
    stubbed = {name_of_call(name, nodes) for name in case.stubs if not name_problem(name, nodes)}
    for location, name in named:
        if problem := name_problem(name, nodes):
            yield location, problem
            continue
        call = name_of_call(name, nodes)
        node = nodes[ExecutionId.parse(call).node]
        if location[0] == "stubs" and call != name and call in case.stubs:
            yield location, f"`{call}` is the same call, and has a stub too; remove one"
        elif location[0] == "stubs":
            yield from (((*location, *key), message) for key, message in stub_problems(case.stubs[name], node))
        elif location[0] == "real" and call in stubbed:
            yield location, f"`{name}` has a stub too; remove one"
        elif (location[0] == "real" or location[1] == "prompts") and not needs_stub(node.spec):
            yield location, why_no_stub(node)
        elif location[1] == "nodes" and expect.nodes[name].calls is not None and not needs_stub(node.spec):
            yield (*location, "calls"), why_no_stub(node)

"""Finds the test files, checks each against its workflow, and runs its cases.

A case is an attempt of the real engine, in a repository of its own.
"""

import asyncio
import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from signal import Signals
from typing import Any

from sandrun import limits
from sandrun.attempt.preflight import load_checked
from sandrun.attempt.preparation import AttemptRequest, Preparation, prepare_run
from sandrun.attempt.runner import AttemptRunner
from sandrun.engine.context import AttemptContext, AttemptOptions
from sandrun.engine.scope import Scope
from sandrun.errors import InputError, Refusal, TemplateError, UsageError, WorkflowError
from sandrun.events import Event, NodeStarted
from sandrun.execution_id import ExecutionId, is_in_item
from sandrun.git.calls import Git
from sandrun.masking import Masker
from sandrun.process.spawn import Spawner
from sandrun.providers.registry import ECHO
from sandrun.records.recorder import Recorder
from sandrun.testing.expectations import Difference, Observed, differences
from sandrun.testing.models import Case, CaseFile, name_of_call, name_problem
from sandrun.testing.scratch import Scratch, ScratchScope
from sandrun.testing.stubs import Stubs, as_printed, needs_stub, stub_problems, why_no_stub
from sandrun.text import read_text_file
from sandrun.workflow.checks import Problems
from sandrun.workflow.document import Document, Location, as_data
from sandrun.workflow.fields import ValidationContext, validate_shape
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.inputs import inputs_from, resolve_inputs
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.models import UsesNode
from sandrun.workflow.options import Overrides

TEST_ENDINGS = (".test.yaml", ".test.yml")


def find_test_files(paths: Sequence[Path]) -> list[Path]:
    """Returns the test files for `paths`. Each is a test file, a workflow with one beside it, or a folder to search."""
    found: dict[Path, Path] = {}
    for path in paths:
        for file in _test_files_of(path):
            found[file.resolve()] = file
    return list(found.values())


def _test_files_of(path: Path) -> list[Path]:
    if not path.exists():
        raise UsageError(f"there is no file or folder {path}")
    if path.is_dir():
        files = sorted(_search(path))
        wanted = f"NAME.test.yaml under {path}"
    elif path.name.endswith(TEST_ENDINGS):
        return [path]
    else:
        beside = [path.parent / (path.stem + ending) for ending in TEST_ENDINGS]
        files = [file for file in beside if file.exists()]
        wanted = str(beside[0])
    if not files:
        raise UsageError(f"there is no {wanted}; `sandrun test --from-run RUN` prints one to start from")
    return files


def _search(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _is_another_projects(Path(parent, name))]
        for name in names:
            file = Path(parent, name)
            # `docker-compose.test.yaml` is not ours, but a file whose workflow was renamed must not pass in silence.
            if name.endswith(TEST_ENDINGS) and (_workflow_of(file).exists() or _has_cases(file)):
                yield file


def _is_another_projects(folder: Path) -> bool:
    """Returns whether a folder holds git's data, installed packages or another checkout."""
    return folder.name in (".git", "node_modules") or (folder / ".git").exists() or (folder / "pyvenv.cfg").exists()


def _has_cases(file: Path) -> bool:
    try:
        return bool(re.search(r"""(?m)^\{?\s*["']?cases["']?\s*:""", read_text_file(file, limits.FILE_BYTES)))
    except ValueError:
        return True


def _workflow_of(file: Path) -> Path:
    name = file.name.rpartition(".test.")[0]
    choices = [file.parent / f"{name}{ending}" for ending in (file.suffix, ".yaml", ".yml")]
    return next(filter(Path.exists, choices), choices[0])


class Suite:
    """One test file that has been checked. Making it raises WorkflowError, with every problem that was found."""

    def __init__(self, file: Path) -> None:
        try:
            document = Document(read_text_file(file, limits.FILE_BYTES), str(file))
        except ValueError as error:
            raise WorkflowError(f"{file} {error}") from None
        self.document = document
        if not isinstance(document.root, dict):
            raise WorkflowError(document.problem((), "a test file is a mapping with a `cases` key"))
        self.cases = validate_shape(CaseFile, ValidationContext(document)).cases
        workflow = _workflow_of(file)
        if not workflow.exists():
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
    """Loads a workflow. If it leaves its agent to `--agent` and the case names none, `echo` takes that place."""
    try:
        return load_checked(file, Overrides(agent=agent))
    except WorkflowError:
        nodes = load_checked(file, Overrides(agent=agent), is_to_run=False).graph.nodes.values()
        if not any(node.spec.calls_agent and not node.spec.provider for node in nodes):
            raise
    return load_checked(file, Overrides(agent=ECHO))


def inputs_of(case: Case, loaded: LoadedWorkflow) -> dict[str, str]:
    """Returns a case's inputs as text, as `-i` would give them. Only a `json` input is read as YAML data."""
    inputs = {}
    for name, value in case.inputs.items():
        declared = loaded.workflow.inputs.get(name)
        if declared and declared.type == "json":
            inputs[name] = json.dumps(as_data(value))
        else:
            inputs[name] = as_printed(value)
    return inputs


def _name_the_calls(case: Case, nodes: dict[str, GraphNode]) -> None:
    """Renames the case's stubs and `real` nodes to the paths that their calls will have."""
    case.stubs = {name_of_call(name, nodes): stubs for name, stubs in case.stubs.items()}
    case.real = [name_of_call(name, nodes) for name in case.real]


def _names_in(case: Case) -> Iterator[tuple[Location, str]]:
    """Yields each name of a node in a case, after its location."""
    expect = case.expect
    for index, name in enumerate(case.real):
        yield ("real", index), name
    for name in case.stubs:
        yield ("stubs", name), name
    for name in expect.nodes:
        yield ("expect", "nodes", name), name
    for name in expect.prompts:
        yield ("expect", "prompts", name), name
    if expect.error and expect.error.node:
        yield ("expect", "error", "node"), expect.error.node


def _node_problems(case: Case, nodes: dict[str, GraphNode]) -> Problems:
    stubbed = {name_of_call(name, nodes) for name in case.stubs if not name_problem(name, nodes)}
    for location, name in _names_in(case):
        problem = name_problem(name, nodes)
        if problem:
            yield location, problem
            continue
        call = name_of_call(name, nodes)
        node = nodes[ExecutionId.parse(call).node]
        makes_call = needs_stub(node.spec)
        match location:
            case ("stubs", _) if call != name and call in case.stubs:
                yield location, f"`{call}` is the same call, and has a stub too; remove one"
            case ("stubs", _):
                for inner, message in stub_problems(case.stubs[name], node):
                    yield (*location, *inner), message
            case ("real", _) if call in stubbed:
                yield location, f"`{name}` has a stub too; remove one"
            case ("real", _) | ("expect", "prompts", _) if not makes_call:
                yield location, why_no_stub(node)
            case ("expect", "nodes", _) if case.expect.nodes[name].calls is not None and not makes_call:
                yield (*location, "calls"), why_no_stub(node)


@dataclass(eq=False, repr=False)
class CaseResult:
    """How one case went. All its text is masked."""

    name: str
    line: int
    seconds: float
    problems: list[str]
    """What kept the case from running as it is written."""
    differences: list[Difference]
    reached: set[str]
    """The ids of the nodes that ran."""

    @property
    def passed(self) -> bool:
        return not (self.problems or self.differences)


class _CaseRunner(AttemptRunner):
    """An attempt in which stubs take the place of calls."""

    def __init__(
        self, preparation: Preparation, spawner: Spawner, stubs: Stubs, held: ExitStack, scratch: Scratch
    ) -> None:
        super().__init__(preparation, spawner, self._collect_call, held, scratch.users_store)
        self.stubs = stubs
        self.calls: list[NodeStarted] = []

    def _collect_call(self, event: Event) -> None:
        if isinstance(event, NodeStarted) and event.folder:
            self.calls.append(event)

    def make_context(self, recorder: Recorder, is_rehearsal: bool) -> AttemptContext:
        context = super().make_context(recorder, is_rehearsal)
        context.options = context.options._replace(stub_for=self.stubs.action_for)
        # Nothing will be resumed, so only checks, `expect.changes` and `patience` need to ask git what changed.
        if not context.definitions.has_check(context.loaded.graph.root):
            context.trees.use[str(self.preparation.directory)].is_unwatched = True
        return context

    async def run_to_end(self) -> None:
        """Runs the attempt. If this is cancelled, the attempt's processes are ended first."""
        async with self.cleanup:
            work = asyncio.create_task(self.run())
            try:
                await asyncio.shield(work)
            except asyncio.CancelledError:
                if not work.done():
                    self.interrupt(Signals.SIGINT)
                    self.hurry()
                await work
                raise


async def run_case(suite: Suite, name: str, scratch: Scratch, spawner: Spawner) -> CaseResult:
    began = time.monotonic()
    case = suite.cases[name]
    line, _ = suite.document.position(("cases", name))
    loaded = suite.workflow_for(case)
    masker = Masker()
    options = AttemptOptions(
        keep_going=case.keep_going, last_attempt=case.last_attempt, heeds_breaker=False, tells_breaker=False
    )
    request = AttemptRequest(inputs_of(case, loaded), {**scratch.node_env, **case.env}, Overrides(), options)
    with ExitStack() as held:
        try:
            places = await scratch.new_repository(Git(spawner), case.files)
            preparation = prepare_run(loaded, request, places.repository, masker)
        except (Refusal, ValueError) as error:
            return CaseResult(name, line, time.monotonic() - began, [masker.mask_text(str(error))], [], set())
        preparation.scope = ScratchScope(**vars(preparation.scope), places=places, programs=scratch.programs)
        await places.add_branches(Git(spawner), _branches_needed(preparation.scope))
        _adapt_to_stubs(preparation.loaded, case, held)
        runner = _CaseRunner(preparation, spawner, Stubs(case, places), held, scratch)
        await runner.run_to_end()
    observed = Observed(preparation.loaded.graph, runner.state, runner.calls, runner.recorder)
    problems = masker.mask([*dict.fromkeys(runner.stubs.problems), *observed.internal_errors()])
    found = []
    if not problems:
        found = [Difference(*masker.mask(each)) for each in differences(case, observed)]
    scratch.discard(places)
    return CaseResult(name, line, time.monotonic() - began, problems, found, observed.reached())


def _branches_needed(scope: Scope) -> Iterator[str]:
    """Yields each worktree's `merge` and `base` that is known before the run, also in the files that this one uses."""
    graph = scope.file.loaded.graph
    render = scope.renderer()
    for node in graph.root.walk():
        if node.graph is not graph:
            continue
        settings = node.spec.worktree
        sources = (settings.merge, settings.base) if settings else ()
        for source in sources:
            if isinstance(source, str):
                with suppress(TemplateError):
                    yield render.text(source, "worktree").strip()
        if isinstance(node.spec, UsesNode):
            inputs: dict[str, Any] = {}
            for name, declared in node.body.graph.workflow.inputs.items():
                with suppress(TemplateError):
                    inputs |= inputs_from(node.spec.with_, {name: declared}, render)
            with suppress(TemplateError):
                yield from _branches_needed(scope.enter_file(node, inputs, Masker()))


def _adapt_to_stubs(loaded: LoadedWorkflow, case: Case, held: ExitStack) -> None:
    """Drops the sandboxes and limits that stubs do not need, and runs items in turn where they share a list of stubs.

    All cases share the workflow, so `held` undoes these changes.
    """

    def override(section: object, key: str, value: Any) -> None:
        held.callback(setattr, section, key, getattr(section, key))
        setattr(section, key, value)

    def nodes_of(names: Iterable[str]) -> set[GraphNode]:
        return {loaded.graph.nodes[ExecutionId.parse(name).node] for name in names}

    real = nodes_of(case.real)
    # A list of stubs goes to the items in their order, not to whichever comes first.
    in_turn = nodes_of(name for name, stubs in case.stubs.items() if isinstance(stubs, list) and not is_in_item(name))
    for node in loaded.graph.root.walk():
        if node.spec.for_each is not None and not in_turn.isdisjoint(node.walk()):
            override(node.spec, "max_parallel", 1)
        if node.spec.sandbox and real.isdisjoint(node.walk()):
            override(node.spec, "sandbox", None)
    if not any(node.spec.calls_agent for node in real):
        override(loaded.workflow, "limits", {})

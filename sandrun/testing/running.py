"""Runs one case: an attempt of the real engine, in a repository of its own."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from signal import Signals
from typing import Any

from sandrun.attempt.preparation import AttemptRequest, Preparation, prepare_run
from sandrun.attempt.runner import AttemptRunner
from sandrun.engine.context import AttemptContext, AttemptOptions
from sandrun.engine.scope import Scope
from sandrun.engine.used_files import enter_file
from sandrun.errors import Refusal, TemplateError
from sandrun.events import Event, NodeStarted
from sandrun.execution_id import ExecutionId
from sandrun.git.calls import Git
from sandrun.masking import Masker
from sandrun.process.spawn import Spawner
from sandrun.records.recorder import Recorder
from sandrun.testing.expectations import Difference, Observed, differences
from sandrun.testing.models import Case
from sandrun.testing.scratch import Scratch, ScratchScope
from sandrun.testing.stubs import Stubs
from sandrun.testing.suite import Suite, inputs_of
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.inputs import inputs_from
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.models import UsesNode
from sandrun.workflow.options import Overrides


@dataclass(eq=False)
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

    def _make_context(self, recorder: Recorder) -> AttemptContext:
        context = super()._make_context(recorder)
        context.stub_for = self.stubs.action_for
        # Nothing will be resumed, so only checks, `expect.changes` and `patience` need to ask git what changed.
        if not context.definitions.has_check(context.loaded.graph.root):
            context.trees.use[str(self.preparation.directory)].is_unreadable = True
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
            preparation = prepare_run(loaded, request, places.repository, masker, False, held)
        except (Refusal, ValueError) as error:
            return CaseResult(name, line, time.monotonic() - began, [masker.mask_text(str(error))], [], set())
        preparation.scope = ScratchScope(**vars(preparation.scope), places=places, programs=scratch.programs)
        await places.add_branches(Git(spawner), _branches_needed(preparation.scope))
        _adapt(preparation.loaded, case, held)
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
                yield from _branches_needed(enter_file(node, scope, inputs, Masker()))


def _adapt(loaded: LoadedWorkflow, case: Case, held: ExitStack) -> None:
    """Drops the sandboxes and limits that stubs do not need. All cases share the workflow, so `held` restores it."""

    def override(section: object, key: str, value: Any) -> None:
        held.callback(setattr, section, key, getattr(section, key))
        setattr(section, key, value)

    def nodes_of(names: Iterable[str]) -> set[GraphNode]:
        return {loaded.graph.nodes[ExecutionId.parse(name).node] for name in names}

    real = nodes_of(case.real)
    # A list of stubs goes to the items in their order, not to whichever comes first.
    in_turn = nodes_of(name for name, stubs in case.stubs.items() if isinstance(stubs, list) and "[" not in name)
    for node in loaded.graph.root.walk():
        if node.spec.for_each is not None and not in_turn.isdisjoint(node.walk()):
            override(node.spec, "max_parallel", 1)
        if node.spec.sandbox and real.isdisjoint(node.walk()):
            override(node.spec, "sandbox", None)
    if not any(node.spec.calls_agent for node in real):
        override(loaded.workflow, "limits", {})

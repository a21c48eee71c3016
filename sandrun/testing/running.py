"""Runs one case: an attempt of the real engine, in a repository of its own."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import ExitStack
from signal import Signals
from typing import Any

from sandrun.engine.attempt import AttemptRunner
from sandrun.engine.context import AttemptContext, AttemptOptions
from sandrun.engine.planning.preparation import AttemptRequest, Preparation, prepare_run
from sandrun.errors import Refusal
from sandrun.events import Event, NodeStarted
from sandrun.execution_id import ExecutionId
from sandrun.git.calls import Git
from sandrun.light_dataclasses import light_dataclass
from sandrun.masking import Masker
from sandrun.process.spawn import Spawner
from sandrun.records.recorder import Recorder
from sandrun.testing.expectations import Difference, Observed, differences
from sandrun.testing.models import Case
from sandrun.testing.scratch import Scratch, ScratchScope
from sandrun.testing.stubs import Stubs
from sandrun.testing.suite import Suite, inputs_of
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.options import Overrides


@light_dataclass
class CaseResult:
    """Its text is masked."""

    name: str
    line: int
    seconds: float
    problems: list[str]
    """What kept it from running as written."""
    differences: list[Difference]
    reached: set[str]

    @property
    def passed(self) -> bool:
        return not (self.problems or self.differences)


class _CaseRunner(AttemptRunner):
    def __init__(
        self, preparation: Preparation, spawner: Spawner, stubs: Stubs, held: ExitStack, scratch: Scratch
    ) -> None:
        super().__init__(preparation, spawner, self._note_call, held, scratch.users_store)
        self.stubs = stubs
        self.calls: list[NodeStarted] = []

    def _note_call(self, event: Event) -> None:
        if isinstance(event, NodeStarted) and event.folder:
            self.calls.append(event)

    def _make_context(self, recorder: Recorder) -> AttemptContext:
        context = super()._make_context(recorder)
        context.stub_for = self.stubs.action_for
        # Nothing will be resumed, so only checks, `expect.changes` and `patience` need to ask git what changed.
        if not context.definitions.has_check(context.loaded.graph.root):
            context.tree_use[str(self.plan.directory)].is_unreadable = True
        return context

    async def run_to_end(self) -> None:
        """If it is cancelled, its processes are ended first."""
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
    case, began, masker = suite.cases[name], time.monotonic(), Masker()
    loaded, (line, _) = suite.workflow_for(case), suite.document.position(("cases", name))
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
        _adapt(preparation.loaded, case, held)
        runner = _CaseRunner(preparation, spawner, Stubs(case, places), held, scratch)
        await runner.run_to_end()
    observed = Observed(preparation.loaded.graph, runner.state, runner.calls, runner.recorder)
    problems = masker.mask([*dict.fromkeys(runner.stubs.problems), *observed.internal_errors()])
    found = [] if problems else [Difference(*map(masker.mask_text, each)) for each in differences(case, observed)]
    scratch.discard(places)
    return CaseResult(name, line, time.monotonic() - began, problems, found, observed.reached())


def _adapt(loaded: LoadedWorkflow, case: Case, held: ExitStack) -> None:
    """Changes the workflow, which all cases share, for as long as this one runs."""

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

"""What is fuzzed. Each target takes bytes, and raises only if sandrun would have shown a traceback."""

import asyncio
import json
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from itertools import zip_longest
from pathlib import Path

from sandrun.attempt.preflight import load_checked, missing_programs, workflow_warnings
from sandrun.attempt.worst_case import worst_case
from sandrun.engine.definitions import Definitions
from sandrun.errors import Failure, Refusal, TemplateError
from sandrun.event_values import Usage
from sandrun.events import PassingEvent
from sandrun.masking import Masker
from sandrun.nodes.agent.call import prepare_call
from sandrun.nodes.agent.spec import AgentNode
from sandrun.nodes.agent.stream_log import messages_in
from sandrun.nodes.leaf import Effects, Facts, NodeRecord, NodeSpending, PrepareContext, RunContext
from sandrun.providers.registry import CLIS
from sandrun.records.journal import encode
from sandrun.records.recorder import Recorder
from sandrun.records.store import RunFolder
from sandrun.records.transcripts import TranscriptReader
from sandrun.report.plans import as_mermaid, as_tree, describe_worst_case
from sandrun.report.progress import Spending
from sandrun.report.words import describe_usage
from sandrun.testing.suite import Suite
from sandrun.text import to_bytes
from sandrun.workflow.options import Overrides
from sandrun.workflow.templates import Renderer, Templates
from tests.fuzz.record_targets import archive, bundle, transcripts
from tests.fuzz.reset_target import resets
from tests.fuzz.seeds import FILES
from tests.support.project import WORKFLOWS

_UNDER_SETTINGS = "nodes: {ask: {agent: claude, prompt: Do it.}, check: {run: make}, more: {uses: used.yaml}}"
NAMES = {
    "inputs": {"text": "a b\nc", "count": 3, "list": [1, "two", {"three": 3.0}], "on": True, "none": None},
    "nodes": {"run-tests": {"output": '{"items": [1, 2]}', "success": False}},
}


@cache
def scratch():
    return tempfile.TemporaryDirectory()


@cache
def _folder_for(target):
    folder = Path(scratch().name, target)
    return shutil.copytree(WORKFLOWS, folder) if target == "cases" else folder


def _written(target, data):
    """Writes each part of `data` as one of the target's files, and returns the first."""
    files = [_folder_for(target) / name for name in FILES[target]]
    for file, part in zip_longest(files, data.split(b"\0", len(files) - 1), fillvalue=b""):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(part)
    return files[0]


def loader(data):
    return _load(_written("loader", data))


def settings(data):
    (file := _written("settings", data).parent.parent / "flow.yaml").write_text(_UNDER_SETTINGS)
    node = "{prompt: Do it.}" if b"agent" in data else "{run: make}"
    file.with_name("used.yaml").write_text(f"nodes: {{inner: {node}}}")
    return _load(file, Overrides(agent="codex" if len(data) % 4 == 0 else None))


def used(data):
    return _load(_written("used", data))


def cases(data):
    with suppress(Refusal):
        return Suite(_written("cases", data))


def _load(file, overrides=None):
    with suppress(Refusal):
        loaded = load_checked(file, overrides or Overrides())
        describe_worst_case(worst_case(loaded))
        list(map(str, (*workflow_warnings(loaded, {}), *missing_programs(loaded, {}))))
        "".join((*as_tree(loaded), *as_mermaid(loaded)))
        for each in loaded.walk():
            for node in each.graph.named.values():
                Definitions(each).as_data(node, True, str)
        return loaded


def templates(data):
    source, known = data.decode(errors="replace"), Templates(["run-tests"])
    try:
        known.reads(source)
    except ValueError:
        return
    for render in (Renderer(known, NAMES).text, Renderer(known, NAMES).value):
        with suppress(TemplateError):
            json.dumps(Masker().mask(render(source, "value")), allow_nan=False)


class _Replay:
    """Stands in for the spawner alone: the bytes go through all that a real call's output does."""

    def __init__(self, data):
        self._data = data

    async def run(self, command, watcher, clocks):
        stdout, _, stderr = self._data.partition(b"\0")
        watcher.stderr(stderr)
        for at in range(0, len(stdout), 1500):
            watcher.stdout(stdout[at : at + 1500])
        return len(self._data) % 2


def _report(event):
    if not isinstance(event, PassingEvent):
        json.loads(encode(event), parse_constant=int)
    if usage := getattr(event, "usage", None):
        spending = Spending()
        spending.add(usage, 1)
        str(spending), describe_usage(usage)


def stream_of(cli):
    spec = AgentNode(agent=cli, prompt="Do it.", permissions="edit", on_denied="warn", stall_timeout="60")
    loop = asyncio.new_event_loop()

    def target(data):
        folder = Path(scratch().name)
        recorder = Recorder(RunFolder(folder), 1, Masker())
        recorder.listeners.append(_report)
        context = PrepareContext(Renderer(Templates([]), {}), folder, {}, recorder.folder, folder)
        identity = dict.fromkeys(("node", "path", "key"), "ask")
        record = NodeRecord(
            recorder=recorder,
            identity=identity,
            folder=".",
            facts=Facts(),
            shows_output=True,
            shows_results=len(data) % 4 > 1,
        )
        effects = Effects(record, str, idempotent=True, needs_record=True)
        run_context = RunContext(
            record=record,
            effects=effects,
            spending=NodeSpending(lambda: None, Usage()),
            spawner=_Replay(data),
            ask=None,
        )
        try:
            json.dumps(loop.run_until_complete(prepare_call(spec, context, CLIS[cli]).perform(run_context)))
        except Failure as failure:
            json.dumps(vars(failure.info), allow_nan=False)
        for entry in TranscriptReader(folder, cli, folder).read(has_ended=True):
            to_bytes(entry.text)
        json.dumps(messages_in(cli, data))

    return target


_PARSERS = (loader, settings, used, cases, templates, archive, bundle, transcripts, resets)
TARGETS = {**{each.__name__: each for each in _PARSERS}, **{cli: stream_of(cli) for cli in CLIS}}

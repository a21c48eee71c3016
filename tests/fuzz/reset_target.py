"""The target for reset times: from each place that names one, to the wait that the retry loop makes of it."""

import json
import math
import tempfile
import time
from pathlib import Path

import httpx

from sandrun.errors import AgentError
from sandrun.harness.policy import Pause, Policy, RunProgress
from sandrun.nodes.http.exchange import advice_on_status
from sandrun.providers import model_apis, stream
from sandrun.providers.base import CliFiles
from sandrun.providers.codex.reader import SessionFiles, fault_in
from sandrun.providers.gemini import ErrorLog, api_fault
from sandrun.report.words import describe_kind

_THREAD = "00000000-0000-7000-8000-000000000000"


def resets(data):
    """A message, which is also tried as a header and as stderr, and then codex's session file."""
    message, _, session = data.partition(b"\0")
    text, log = message.decode(errors="replace"), ErrorLog()
    faults = [fault_in(text), model_apis.fault_of(text, 429), api_fault(text, 429)]
    faults += [notice.fault for line in text.split("\n") for notice in log.read(line)]
    faults += [log.fault(text), *_from_session(text, session)]
    advice = [fault.facts() for fault in faults if fault]
    for name in (b"retry-after", b"x-ratelimit-reset"):
        advice.append(advice_on_status(429, httpx.Headers({name: message, b"x-ratelimit-remaining": b"0"})))
    for facts in advice:
        error = AgentError("It failed.", **facts).info
        json.dumps(vars(error), allow_nan=False)
        describe_kind(error)
        decision = Policy(1, 60).decide(RunProgress(1, error), 1, time.time())
        assert not isinstance(decision, Pause) or 0 < decision.seconds < math.inf


def _from_session(message, session):
    with tempfile.TemporaryDirectory() as folder:
        (day := Path(folder, "1970/01/01")).mkdir(parents=True)
        (day / f"{_THREAD}.jsonl").write_bytes(session)
        files = CliFiles({"TZ": "Asia/Tokyo"} if len(message) % 2 else {}, Path(folder), Path, 0)
        events = SessionFiles(Path(folder), files, _THREAD).failed_turn(message)
        return [event.fault for event in events if isinstance(event, stream.Diagnosis)]

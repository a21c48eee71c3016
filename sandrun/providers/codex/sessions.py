"""What codex's session files hold and its stream does not: a failure's code and reset, and further usage."""

import os
import re
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from sandrun.errors import Fault
from sandrun.events import Usage
from sandrun.limits import MIB
from sandrun.providers import stream
from sandrun.providers.base import CliFiles
from sandrun.providers.cli_home import folder_from, names_in, read_part
from sandrun.providers.codex.faults import KIND_OF_CODE, end_of_reset_minute, fault_in
from sandrun.providers.parsing import count, field_of, json_lines, number

_FIRST_LINE_BYTES = MIB // 4
_END_BYTES = 4 * MIB
_SUBAGENTS_BYTES = 64 * MIB
_DAY = 86400


def codex_folder(env: Mapping[str, str]) -> Path:
    return folder_from(env, "CODEX_HOME", ".codex")


def usage_in(counts: Any) -> Usage:
    cached = count(counts, "cached_input_tokens")
    return Usage(count(counts, "input_tokens"), count(counts, "output_tokens"), None, cached)


class SessionFiles:
    """The files of one call's thread and of its subagents."""

    def __init__(self, folder: Path, files: CliFiles, thread: str) -> None:
        self._root = files.on_host(folder)
        self._files = files
        self._thread = thread

    def failed_turn(self, message: str) -> Iterator[stream.StreamEvent]:
        """The usage and the fault of a turn that has failed with this message."""
        file = self._files_around(_began(self._thread)).get(self._thread)
        content = read_part(self._root, file, _END_BYTES, from_end=True) if file else b""
        total = Usage()
        limits = None
        code = ""
        for entry in self._of_this_call(content, b'"token_count"', b'"task_complete"'):
            match entry.get("payload"):
                case {"type": "token_count", "info": info, "rate_limits": limits}:
                    used = usage_in(field_of(info, "total_token_usage"))
                    if used.tokens:
                        total = used
                case {"type": "task_complete", "error": {"codex_error_info": str(code)}}:
                    pass
        if total.tokens:
            yield stream.SessionTotal(total)
        elif not content:
            yield stream.Spent(Usage(at_least=True))
        fault = fault_in(message)
        if code in KIND_OF_CODE and not (fault and fault.kind in (KIND_OF_CODE[code], "quota")):
            fault = Fault(KIND_OF_CODE[code])
        if fault and fault.kind == "rate_limit" and fault.retry_at is None:
            fault = Fault("rate_limit", _reset(limits, self._named_reset(message)))
        if fault:
            yield stream.Diagnosis(fault)

    def cli_version(self) -> Any:
        file = self._files_around(_began(self._thread)).get(self._thread)
        if file is None:
            return None
        return self._session_meta(file).get("cli_version")

    def _session_meta(self, file: Path) -> dict[str, Any]:
        match next(json_lines(read_part(self._root, file, _FIRST_LINE_BYTES), b'"session_meta"'), None):
            case {"payload": dict(meta)}:
                return meta
        return {}

    def subagents_usage(self, known: Collection[str]) -> Usage:
        """What all subagents used. The stream names only the `known` ones, not those that they started in turn."""
        used = Usage()
        missing = set(known)
        bytes_left = _SUBAGENTS_BYTES
        for thread, file in self._files_around(self._files.since, time.time(), *map(_began, known)).items():
            if thread not in known and not self._is_new_subagent(thread, file):
                continue
            content = read_part(self._root, file, bytes_left)
            bytes_left -= len(content)
            for entry in self._of_this_call(content, b'"token_usage_record"'):
                match entry:
                    # A subagent's file may begin with a copy of its parent's history.
                    case {"type": "token_usage_record", "payload": {"thread_id": owner, "usage": counts}} if (
                        owner == thread
                    ):
                        used += usage_in(counts)
                        missing.discard(thread)
        return used + Usage(at_least=bool(missing) or not known or not bytes_left)

    def _is_new_subagent(self, thread: str, file: Path) -> bool:
        if thread == self._thread or _began(thread) < self._files.since:
            return False
        return self._session_meta(file).get("session_id") == self._thread

    def _files_around(self, *moments: float) -> dict[str, Path]:
        """The file of each thread that began near these moments. Its folder is its day, in an unknown time zone."""
        days = {time.strftime("%Y/%m/%d", time.gmtime(at + shift)) for at in moments for shift in (-_DAY, 0, _DAY)}
        return {
            name.removesuffix(".jsonl")[-36:]: Path(day, name)
            for day in days
            for name in names_in(self._root, Path(day))
            if name.endswith(".jsonl")
        }

    def _of_this_call(self, content: bytes, *words: bytes) -> Iterator[dict[str, Any]]:
        began = f"{datetime.fromtimestamp(self._files.since, UTC):%Y-%m-%dT%H:%M:%S.%f}"
        return (entry for entry in json_lines(content, *words) if str(entry.get("timestamp")) >= began)

    def _named_reset(self, message: str) -> float | None:
        """The reset that a message names, read in the time zone of the call, which may not be ours."""
        zone = self._files.env.get("TZ")
        if zone == os.environ.get("TZ"):
            return end_of_reset_minute(message, None)
        with suppress(KeyError, ValueError, OSError):
            return end_of_reset_minute(message, ZoneInfo((zone or "localtime").lstrip(":")))
        return None


def _began(thread: str) -> float:
    """When a thread began. Its id is a version 7 UUID, which starts with its time."""
    start = re.match(r"([0-9a-f]{8})-([0-9a-f]{4})-7", thread)
    if start is None:
        return 0
    return int(start[1] + start[2], 16) / 1000


def _reset(limits: Any, named: float | None) -> float | None:
    """The last reset of the windows that are spent, or else the exact time of the one that the message names."""
    resets = []
    for window in (field_of(limits, "primary"), field_of(limits, "secondary")):
        at = number(field_of(window, "resets_at"))
        if at:
            is_spent = (number(window.get("used_percent")) or 0) >= 100
            if is_spent or (named and named - 60 <= at < named):
                resets.append(at)
    latest = max(resets, default=None)
    # The message may name a later limit, of which the windows say nothing.
    if latest is None or (named and latest < named - 120):
        return named
    return latest

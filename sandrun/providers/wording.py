"""Reads a CLI's or an API's messages, where nothing else says what has failed or how long to wait."""

import re
import time
from collections.abc import Callable, Mapping

from sandrun.durations import parse_duration
from sandrun.errors import Fault, FaultKind

Wordings = Mapping[FaultKind, str]
"""A pattern for each kind. The first that fits counts."""


def fault_worded(text: str, wordings: Wordings, fits: Callable[[str, str], object] = re.search) -> Fault | None:
    return next((Fault(kind) for kind, pattern in wordings.items() if fits(pattern, text)), None)


def end_of_wait(text: str, pattern: str) -> float | None:
    """When the wait ends that the pattern's first group finds, such as `1m30s`, in Unix seconds."""
    wait = re.search(pattern, text)
    return time.time() + parse_duration(wait[1].lower().replace("min", "m")) if wait else None

"""Durations as people write and read them. `math.inf` stands for no limit."""

import math
import re

_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_PART = rf"{_NUMBER} *(ms|s|m|h|d) *"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(text: str) -> float:
    spelled = text.strip().lower()
    if spelled == "none":
        return math.inf
    if re.fullmatch(_NUMBER, spelled):
        return float(spelled)
    if not spelled or re.sub(_PART, "", spelled):
        raise ValueError(f"{text!r} is not a duration; write seconds, or 500ms, 90s, 10m, 1h30m, or none")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, spelled))


def parse_time_limit(text: str) -> float:
    seconds = parse_duration(text)
    if seconds == 0:
        raise ValueError("a limit of 0 would end everything at once; write none to lift the limit")
    return seconds


def format_duration(seconds: float) -> str:
    if math.isinf(seconds):
        return "none"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{round(seconds, 1):g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    counts = {"h": hours, "m": minutes, "s": rest}
    return "".join(f"{count}{unit}" for unit, count in counts.items() if count)

"""Checks a node's `given.json` as it arrives, since `show`, `logs` and `report` trust its shape."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sandrun import limits
from sandrun.maintenance.archive.paths import refuse
from sandrun.text import parse_json


class _Given(BaseModel):
    """The keys that are read as more than a value to show."""

    argv: list[str] = []
    env: dict[str, Any] = {}
    headers: dict[str, Any] = {}
    cwd: str = ""
    prompt: str = ""
    stdin: str = ""
    body: str = ""


def check_given(file: Path) -> None:
    """Raises RecordAccessError."""
    if file.stat().st_size > limits.LINE_BYTES:
        refuse(f"a {file.name} of its record is larger than {limits.in_mib(limits.LINE_BYTES)}")
    try:
        _Given.model_validate(parse_json(file.read_bytes().decode(errors="replace")))
    except json.JSONDecodeError:
        pass  # A runner that was killed leaves it torn, and readers pass over that.
    except ValueError:
        refuse(f"a {file.name} of its record is damaged")

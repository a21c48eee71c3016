"""Fills in the keys that shape a run, such as `agent` and `repeat.max`, from templates that read inputs."""

from collections.abc import Mapping
from typing import Any

from sandrun.errors import TemplateError
from sandrun.text import as_text, suggest
from sandrun.workflow.templates import Renderer, Templates


class InputKeys:
    def __init__(self, declared: list[str], known: Mapping[str, Any]) -> None:
        self._declared, self._known, self._templates = declared, known, Templates(declared)
        self.read: set[str] = set()

    def fill(self, source: str) -> str | None:
        """None if an input that it reads is not known yet. Raises ValueError."""
        names = set()
        for read in self._templates.reads(source):
            if read[0] != "inputs" or not read[1:]:
                raise ValueError("it is settled before any node runs, so it can read only `inputs.NAME`")
            if read[1] not in self._declared:
                raise ValueError(f"there is no input `{read[1]}`; {suggest(read[1], self._declared)}")
            names.add(read[1])
        self.read |= names
        if not names <= self._known.keys():
            return None
        try:
            return as_text(Renderer(self._templates, {"inputs": self._known}).value(source, source)).strip()
        except TemplateError as error:
            raise ValueError(error.info.message) from None

"""Counts a workflow against the limits. A file counts once for each use, so nesting cannot multiply the cost."""

from typing import Any

from sandrun import limits
from sandrun.errors import WorkflowError
from sandrun.light_dataclasses import mutable_dataclass
from sandrun.workflow.document import Document, Location


@mutable_dataclass
class Size:
    files: int = 0
    nodes: int = 0
    values: int = 0
    characters: int = 0

    def add(self, document: Document) -> None:
        """Raises WorkflowError past a limit."""
        self.files += 1
        self.nodes += _count_nodes(document.root)
        self.add_values(document, document)

    def add_values(self, counted: Document, document: Document) -> None:
        """`counted` is the workflow file `document`, or settings that are read anew for it. Raises WorkflowError."""
        self.values += counted.values
        self.characters += counted.characters
        if self.nodes > limits.NODES:
            limit = f"{limits.NODES:,} nodes"
        elif self.files - 1 > limits.USES:
            limit = f"{limits.USES:,} `uses`"
        elif self.values > limits.YAML_VALUES or self.characters > limits.YAML_CHARACTERS:
            limit = f"{limits.YAML_VALUES:,} values or {limits.in_mib(limits.YAML_CHARACTERS)} of text"
        else:
            return
        what = "the file" if self.files == 1 else "with each use of a file counted, the workflow"
        what = what if counted is document else f"with {counted.file} counted for each use of a file, the workflow"
        raise WorkflowError(document.problem(("nodes",), f"{what} passes the limit of {limit}"))

    def add_text(self, characters: int, document: Document, location: Location) -> None:
        """A prompt or schema that is put together or parsed anew for each use. Raises WorkflowError past the limit."""
        self.characters += characters
        if self.characters > limits.YAML_CHARACTERS:
            limit = f"the limit of {limits.in_mib(limits.YAML_CHARACTERS)} of text"
            message = f"with each use and each include counted, the workflow passes {limit}"
            raise WorkflowError(document.problem(location, message))


def _count_nodes(holder: Any) -> int:
    if not isinstance(holder, dict):
        return 0
    blocks = [block for key in ("nodes", "finally", "branch") if isinstance(block := holder.get(key), dict)]
    return _count_nodes(holder.get("on_error")) + sum(1 + _count_nodes(n) for block in blocks for n in block.values())

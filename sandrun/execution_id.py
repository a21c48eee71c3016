"""Names one execution of a node: its id, and the items, rounds and worktrees that it is inside.

On disk it is text, in two forms. The `path` is for people: `test[0]#2` is round 2 of the first item. The `key` names
an item by its value instead, and so means the same work in every attempt: `test[5c1b8a88e0f3a9c7.1]@#2`.
Its `name` is only ever shown: the path with each item's label, as in `test[0: login]#2`.

An item of a backlog is named in all three by the key that `once_per` gives it: `fix[14]`, `fix[=14]`, `fix[14: login]`.
"""

import re
from collections.abc import Sequence
from dataclasses import field
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

from sandrun.light_dataclasses import value_dataclass
from sandrun.text import to_bytes

_STEP = r"\[([^\]]*)\]|#(\d+)|@"
_BY_KEY = "="


@value_dataclass
class Item:
    name: str
    """A digest of its value, and which of the equal values it is. Or its key in a backlog, after `=`."""
    index: int = field(default=0, compare=False)
    label: str = field(default="", compare=False)
    """What people call it: one short line, with no secret."""

    @staticmethod
    def with_key(key: str, index: int, label: str) -> "Item":
        return Item(_BY_KEY + key, index, label)

    @property
    def key(self) -> str | None:
        """Its key in a backlog, as `spell_key` gives it."""
        return self.name[1:] if self.name.startswith(_BY_KEY) else None


def spell_key(text: str) -> str:
    """Any text as a key that can stand between brackets. What would be misread there is written as in a URL."""

    def escaped(characters: str) -> str:
        return "".join(f"%{byte:02X}" for byte in to_bytes(characters))

    spelled = re.sub(r"[\[\]]|%(?=[0-9A-F]{2})|(?<=:) |\A | \Z", lambda match: escaped(match[0]), text)
    if spelled.isprintable():
        return spelled
    return "".join(each if each.isprintable() else escaped(each) for each in spelled)


class Round(NamedTuple):
    number: int


class InWorktree(NamedTuple):
    """Sets a node's work apart from the commit and merge around it."""


Step = Item | Round | InWorktree


@value_dataclass
class ExecutionId:
    node: str
    steps: tuple[Step, ...] = ()
    """From the outside in."""

    @staticmethod
    def parse(key: str) -> "ExecutionId":
        """From a key, or from a path. Compare the result only with those parsed from the same form."""
        node = re.split(r"[\[#@]", key, maxsplit=1)[0]
        steps = (Item(name) if name else Round(int(n)) if n else InWorktree() for name, n in re.findall(_STEP, key))
        return ExecutionId(node, tuple(steps))

    @cached_property
    def key(self) -> str:
        return self.node + "".join(
            f"[{each.name}]" if isinstance(each, Item) else _spelled(each) for each in self.steps
        )

    @cached_property
    def path(self) -> str:
        return self.node + "".join(_spelled(each) for each in self.steps if not isinstance(each, InWorktree))

    @property
    def items(self) -> tuple[Item, ...]:
        return tuple(each for each in self.steps if isinstance(each, Item))

    @cached_property
    def labels(self) -> tuple[str, ...]:
        return tuple(each.label for each in self.items)

    @property
    def name(self) -> str:
        return with_labels(self.path, self.labels)

    @property
    def in_any_round(self) -> "ExecutionId":
        """Equal for the executions of one node that differ only in their rounds."""
        return ExecutionId(self.node, self.items)

    def is_within(self, steps: tuple[Step, ...]) -> bool:
        return self.steps[: len(steps)] == steps

    def parting(self, other: "ExecutionId") -> tuple[Step, Step] | None:
        """The first of its steps that differs from the other's, and that one."""
        return next(((a, b) for a, b in zip(self.steps, other.steps, strict=False) if a != b), None)

    def moved(self, inner_path: str, old_path: str) -> str:
        """The path of an execution inside this one, which was at `old_path` before its item moved in the list."""
        inner = ExecutionId.parse(inner_path).node
        return inner + self.path[len(self.node) :] + inner_path[len(inner) + len(old_path) - len(self.node) :]


def with_labels(path: str, labels: Sequence[str]) -> str:
    """`labels` go with the path's items, from the outside in. The index stays, so that no two items read the same."""
    if not any(labels):
        return path
    *opened, rest = path.split("]")
    pairs = zip_longest(opened, labels[: len(opened)])
    return "".join(f"{part}: {label}]" if label else f"{part}]" for part, label in pairs) + rest


def without_labels(name: str) -> str:
    """The path, so that a name can be copied from the screen into a command."""
    return re.sub(r": [^\[\]]*(?=\])", "", name)


def without_worktrees(key: str) -> str:
    """The key that a node shares with the work in its worktree. An `@` between brackets belongs to an item's key."""
    return re.sub(r"@(?![^\[]*\])", "", key) if "@" in key else key


def short_name(path: str, labels: Sequence[str] = (), is_pass: bool = False) -> str:
    """For a row of a tree, in which the rows above tell the rest. A pass is an item or a round."""
    node = re.split(r"[\[#]", path, maxsplit=1)[0].rpartition("/")[2]
    if not is_pass:
        return node
    if path.endswith("]"):
        return with_labels(node + path[path.rfind("[") :], labels[path.count("[") - 1 :])
    return f"round {path.rpartition('#')[2]}"


def _spelled(step: Step) -> str:
    if isinstance(step, Item):
        return f"[{step.key or step.index}]"
    return f"#{step.number}" if isinstance(step, Round) else "@"

"""Names one execution of a node: its id, and the items, rounds and worktrees that it is inside.

On disk it is text, in two forms. The `path` is for people: `test[0]#2` is round 2 of the first item. The `key` names
an item by its value instead, and so means the same work in every attempt: `test[5c1b8a88e0f3a9c7.1]@#2`.
Its `name` is only ever shown: the path with each item's label, as in `test[0: login]#2`.

An item of a backlog is named in all three by the key that `once_per` gives it: `fix[14]`, `fix[=14]`, `fix[14: login]`.

Only this module knows that spelling. Code that holds a path or a key as text uses the functions at its end.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

from sandrun.text import to_bytes

_STEP = r"\[(?P<item>[^\]]*)\]|#(?P<round>\d+)|@"
_ROUND = r"#\d+(?![^\[]*\])"  # A `#` between brackets belongs to an item's key.
_BY_KEY = "="
# Brackets would end the key, `%XX` would read as an escape, ": " as the start of a label, and outer spaces get lost.
_MISREAD_IN_A_KEY = r"[\[\]]|%(?=[0-9A-F]{2})|(?<=:) |\A | \Z"


@dataclass(frozen=True, repr=False)
class Item:
    """One item of a `for_each`."""

    name: str
    """A digest of its value, and which of the equal values it is. In a backlog, it is `=` and the item's key."""
    index: int = field(default=0, compare=False)
    label: str = field(default="", compare=False)
    """What people call the item: one short line, with no secret."""

    @staticmethod
    def with_key(key: str, index: int, label: str) -> "Item":
        return Item(_BY_KEY + key, index, label)

    @property
    def key(self) -> str | None:
        """The item's key in a backlog, as `spell_key` gives it."""
        if self.name.startswith(_BY_KEY):
            return self.name.removeprefix(_BY_KEY)
        return None


class Round(NamedTuple):
    """One round of a `repeat`."""

    number: int


class InWorktree(NamedTuple):
    """This step sets a node's work apart from the commit and merge around it."""


Step = Item | Round | InWorktree


@dataclass(frozen=True, repr=False)
class ExecutionId:
    """A node, with the items and rounds that one execution of it lies in."""

    node: str
    steps: tuple[Step, ...] = ()
    """The items, rounds and worktrees that it is inside, the outermost first."""

    @staticmethod
    def parse(key: str) -> "ExecutionId":
        """Reads a key or a path. Compare the result only with those that were read from the same form."""
        steps: list[Step] = []
        for step in re.finditer(_STEP, key):
            if step["item"]:
                steps.append(Item(step["item"]))
            elif step["round"]:
                steps.append(Round(int(step["round"])))
            else:
                steps.append(InWorktree())
        return ExecutionId(node_of(key), tuple(steps))

    @cached_property
    def key(self) -> str:
        return self.node + "".join(map(_in_key, self.steps))

    @cached_property
    def path(self) -> str:
        return self.node + "".join(map(_in_path, self.steps))

    @property
    def items(self) -> tuple[Item, ...]:
        return tuple(step for step in self.steps if isinstance(step, Item))

    @cached_property
    def labels(self) -> tuple[str, ...]:
        return tuple(item.label for item in self.items)

    @property
    def name(self) -> str:
        return with_labels(self.path, self.labels)

    @property
    def without_rounds(self) -> "ExecutionId":
        """Returns an id that is equal for the executions of one node that differ only in their rounds."""
        return ExecutionId(self.node, self.items)

    def is_within(self, steps: tuple[Step, ...]) -> bool:
        """Tells whether the execution lies in all these items, rounds and worktrees, given from the outermost on."""
        return self.steps[: len(steps)] == steps

    def first_differing_steps(self, other: "ExecutionId") -> tuple[Step, Step] | None:
        """Returns the first pair of steps in which the two ids differ: this one's, and the other's."""
        for ours, theirs in zip(self.steps, other.steps, strict=False):
            if ours != theirs:
                return ours, theirs
        return None

    def new_path_of(self, inner_path: str, old_path: str) -> str:
        """Returns the present path of an execution inside this one, after this one's item has moved in its list.

        `inner_path` is the inner execution's recorded path, and `old_path` is this one's.
        """
        inner_steps = steps_of(inner_path)[len(steps_of(old_path)) :]
        return node_of(inner_path) + steps_of(self.path) + inner_steps


def _in_key(step: Step) -> str:
    if isinstance(step, Item):
        return f"[{step.name}]"
    if isinstance(step, Round):
        return f"#{step.number}"
    return "@"


def _in_path(step: Step) -> str:
    if isinstance(step, Item):
        return f"[{step.key or step.index}]"
    if isinstance(step, Round):
        return f"#{step.number}"
    return ""


def spell_key(text: str) -> str:
    """Makes any text a backlog's key that can stand between brackets. What would be misread is written as in a URL."""
    spelled = re.sub(_MISREAD_IN_A_KEY, lambda match: _percent_encoded(match[0]), text)
    if spelled.isprintable():
        return spelled
    return "".join(each if each.isprintable() else _percent_encoded(each) for each in spelled)


def _percent_encoded(characters: str) -> str:
    return "".join(f"%{byte:02X}" for byte in to_bytes(characters))


def node_of(path: str) -> str:
    """Returns the node's id: `test` for `test[0]#2`."""
    return re.split(r"[\[#@]", path, maxsplit=1)[0]


def steps_of(path: str) -> str:
    """Returns what follows the node's id: `[0]#2` for `test[0]#2`."""
    return path.removeprefix(node_of(path))


def is_in_item(path: str) -> bool:
    """Tells whether the path or key is an item's, or that of anything inside one."""
    return "[" in path


def before_rounds(path: str) -> str:
    """Returns the path up to its first round: `fix[#14]` for `fix[#14]#2`."""
    return re.split(_ROUND, path, maxsplit=1)[0]


def without_round_numbers(path: str) -> str:
    """Returns a text that is equal for the paths which differ only in the numbers of their rounds."""
    return re.sub(_ROUND, "#", path)


def ends_in_item(path: str) -> bool:
    return path.endswith("]")


def ends_in_worktree(key: str) -> bool:
    return key.endswith("@")


def fan_out_of(path: str) -> str | None:
    """Returns the path of the `for_each` that `path` is an item of, or None if it does not end in an item."""
    if not ends_in_item(path):
        return None
    return path.rpartition("[")[0]


def is_covered_by(path: str, name: str) -> bool:
    """Tells whether `path` is `name` itself, or one of its items or rounds, however deep."""
    return path == name or path.startswith((f"{name}#", f"{name}["))


def names_covering(path: str) -> list[str]:
    """Returns the names that cover `path`, the narrowest first: `test[0]#2`, `test[0]` and `test`."""
    wider = [path[: step.start()] for step in re.finditer(_STEP, path)]
    return [path, *reversed(wider)]


def with_labels(path: str, labels: Sequence[str]) -> str:
    """Adds a label to each of the path's items, the outermost first. The index stays, so no two items read the same."""
    if not any(labels):
        return path
    *parts, rest = path.split("]")
    name = ""
    for part, label in zip_longest(parts, labels[: len(parts)]):
        if label:
            name += f"{part}: {label}]"
        else:
            name += f"{part}]"
    return name + rest


def without_labels(name: str) -> str:
    """Returns the path, so that a name can be copied from the screen into a command."""
    return re.sub(r": [^\[\]]*(?=\])", "", name)


def without_worktrees(key: str) -> str:
    """Returns the key that a node shares with the work in its worktree. An `@` in brackets is part of an item's key."""
    if "@" not in key:
        return key
    return re.sub(r"@(?![^\[]*\])", "", key)


def short_name(path: str, labels: Sequence[str] = (), is_pass: bool = False) -> str:
    """Names a row of a tree, in which the rows above tell the rest. `is_pass` says that it is an item or a round."""
    node = node_of(path).rpartition("/")[2]
    if not is_pass:
        return node
    if ends_in_item(path):
        last_item = path[path.rfind("[") :]
        outer_items = path.count("[") - 1
        return with_labels(node + last_item, labels[outer_items:])
    return f"round {path.rpartition('#')[2]}"

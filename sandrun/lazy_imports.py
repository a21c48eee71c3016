"""A registry whose entries are imported when they are first used, so that a run loads only those that it needs."""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

T = TypeVar("T")


class LazyImports(Mapping[str, T]):
    def __init__(self, dotted_names: Mapping[str, str]) -> None:
        """`dotted_names` says where each entry is defined, as in `package.module.NAME`."""
        self._dotted_names = dotted_names

    def __getitem__(self, key: str) -> T:
        entry: T = _imported(self._dotted_names[key])
        return entry

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key in self._dotted_names

    def __iter__(self) -> Iterator[str]:
        return iter(self._dotted_names)

    def __len__(self) -> int:
        return len(self._dotted_names)


@cache
def _imported(dotted_name: str) -> Any:
    module, _, name = dotted_name.rpartition(".")
    return getattr(import_module(module), name)

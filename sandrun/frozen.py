"""Dataclasses that only the type checker holds frozen, and that compare by identity.

Each method of a dataclass is compiled at every start, and a frozen one is three times as slow to make. These get
only `__init__`. Use `dataclass(frozen=True)` where values are compared or hashed.
"""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def frozen(kind: type[T]) -> type[T]:
    return _with_init(kind, by_keyword=False)


@dataclass_transform(frozen_default=True, eq_default=False, kw_only_default=True, field_specifiers=(field,))
def frozen_by_keyword(kind: type[T]) -> type[T]:
    return _with_init(kind, by_keyword=True)


def _with_init(kind: type[T], by_keyword: bool) -> type[T]:
    kind.__doc__ = kind.__doc__ or kind.__name__  # Or one is worked out from its signature.
    return dataclass(kw_only=by_keyword, eq=False, repr=False)(kind)

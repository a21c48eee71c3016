"""Dataclasses that cost little at start-up. Only the type checker keeps them read-only.

Each method of an ordinary dataclass is compiled at every start, and a frozen one takes three times as long. These
compile only `__init__`, at its first use, and share their other methods. All but `value_dataclass` compare by identity.
"""

from dataclasses import dataclass, field, fields
from operator import attrgetter
from reprlib import recursive_repr
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def light_dataclass(cls: type[T]) -> type[T]:
    return _build(cls, kw_only=False)


@dataclass_transform(frozen_default=True, eq_default=False, kw_only_default=True, field_specifiers=(field,))
def keyword_dataclass(cls: type[T]) -> type[T]:
    """A light dataclass whose fields are given by keyword."""
    return _build(cls, kw_only=True)


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def mutable_dataclass(cls: type[T]) -> type[T]:
    return _build(cls, kw_only=False)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def value_dataclass(cls: type[T]) -> type[T]:
    """A light dataclass that is compared and hashed by its fields."""
    built: Any = _build(cls, kw_only=False)
    values = attrgetter(*(each.name for each in fields(built) if each.compare))
    built.__eq__ = lambda self, other: type(other) is type(self) and values(self) == values(other)
    built.__hash__ = lambda self: hash(values(self))
    return cls


@recursive_repr()
def _repr(self: Any) -> str:
    values = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__name__}({', '.join(values)})"


def _build(cls: type[T], kw_only: bool) -> type[T]:
    cls.__doc__ = cls.__doc__ or cls.__name__  # Or one is worked out from its signature.
    if cls.__repr__ is object.__repr__:
        cls.__repr__ = _repr  # type: ignore[method-assign]

    def first_init(self: T, /, *values: Any, **named: Any) -> None:
        # A bare class that inherits only the fields, as `dataclass` cannot be applied twice.
        shared = ("__dataclass_fields__", "__dataclass_params__", "__post_init__", "__doc__")
        base = type(cls.__name__, (), {name: getattr(cls, name) for name in shared if hasattr(cls, name)})
        twin: Any = dataclass(eq=False, repr=False)(type(cls.__name__, (base,), {"__doc__": cls.__doc__}))
        cls.__init__ = twin.__init__  # type: ignore[method-assign]
        cls.__init__(self, *values, **named)

    cls.__init__ = first_init  # type: ignore[method-assign,assignment]
    return dataclass(init=False, kw_only=kw_only, eq=False, repr=False)(cls)

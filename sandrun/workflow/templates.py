"""Finds, compiles and renders a workflow's templates, each within a limit of time and memory.

The dialect itself is in `jinja.py`. That is loaded only for a workflow that has a template.
"""

import gc
import os
import re
import resource
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from sandrun import limits
from sandrun.errors import Failure, TemplateError
from sandrun.workflow.document import Location
from sandrun.workflow.values import Escape, describe

if TYPE_CHECKING:
    from sandrun.workflow.jinja import Compiled

T = TypeVar("T")

Read = tuple[str, ...]
"""A name that a template reads and the fixed keys after it, such as `("nodes", "plan", "output")`."""

_OPENS_A_COMMENT = re.compile(r"(?<![${])\{#[-+\s]")


def is_template(source: str) -> bool:
    return "{{" in source or "{%" in source or ("{#" in source and bool(comment_starts(source)))


def comment_starts(source: str) -> set[int]:
    """Finds where comments start, as opposed to text such as `${#files[@]}`.

    A comment is `{# ... #}` with a space, or Jinja's `-` or `+`, just inside both ends, and no `$` before it.
    """
    starts = set()
    end = 0
    for opening in _OPENS_A_COMMENT.finditer(source):
        if end < opening.end():
            end = source.find("#}", opening.end())
            if end < 0:
                break
        if source[end - 1].isspace() or source[end - 1] in "-+":
            starts.add(opening.start())
    return starts


def as_template(expression: str) -> str:
    """Puts a bare expression in braces, as `when`, `until` and `for_each` take either."""
    if is_template(expression):
        return expression.strip()
    return "{{ " + expression + " }}"


def strings_in(value: Any, location: Location = ()) -> Iterator[tuple[Location, str]]:
    """Yields each text in some data, keys included, with its location."""
    if isinstance(value, str):
        yield location, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield (*location, key), key
            yield from strings_in(item, (*location, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from strings_in(item, (*location, index))


class Templates:
    """Compiles each of one workflow's templates once."""

    def __init__(self, names: list[str]) -> None:
        """`names` are those of the nodes and inputs. A hyphen in one of them is not read as a minus."""
        self._hyphenated = frozenset(name for name in names if "-" in name)
        self._compiled: dict[str, Compiled] = {}

    def compile(self, source: str) -> "Compiled":
        if source not in self._compiled:
            from sandrun.workflow.jinja import Compiled

            self._compiled[source] = Compiled(source, comment_starts(source), self._hyphenated)
        return self._compiled[source]

    def reads(self, source: str) -> frozenset[Read]:
        """Returns what a template reads. Raises ValueError if it is not well formed."""
        if not is_template(source):
            return frozenset()
        return self.compile(source).reads


class Renderer:
    """Renders templates with the names that they may read. `what` is the key being rendered, for the error."""

    def __init__(self, templates: Templates, names: Mapping[str, Any]) -> None:
        self._templates = templates
        self._names = names

    def text(self, source: str, what: str, escape: Escape | None = None) -> str:
        return str(self._render(source, what, lambda compiled: compiled.text(self._names, escape)))

    def value(self, source: Any, what: str) -> Any:
        """Renders every text in some data. A text that is exactly one `{{ }}` keeps the type of its value."""
        if isinstance(source, dict):
            return {self.text(key, what): self.value(item, what) for key, item in source.items()}
        if isinstance(source, list):
            return [self.value(item, what) for item in source]
        if not isinstance(source, str):
            return source
        return self._render(source, what, lambda compiled: compiled.value(self._names))

    def variables(self, sources: Mapping[str, str]) -> dict[str, str]:
        return {name: self.text(source, f"env.{name}") for name, source in sources.items()}

    def condition(self, source: str, what: str) -> bool:
        value = self.value(as_template(source), what)
        if not isinstance(value, bool):
            fix = "compare it with something, as in `x == 'yes'`"
            raise TemplateError(f"`{what}` must give true or false, but gave {describe(value)}; {fix}")
        return value

    def _render(self, source: str, what: str, render: Callable[["Compiled"], Any]) -> Any:
        if not is_template(source):
            return str(source)
        try:
            return _within_limits(lambda: render(self._templates.compile(source)))
        except Exception as error:
            error.__traceback__ = None  # Its frames hold the template's values, and a handled failure is kept.
            reason = _reason_for(error)
        raise TemplateError(f"in `{what}`: {reason}")


def _reason_for(error: Exception) -> str:
    if isinstance(error, Failure):
        return error.info.message
    return str(error) or type(error).__name__


class _OutOfTime(BaseException):
    """This is no `Exception`, so that no `except Exception` in a filter can swallow it."""


def _raise_out_of_time(*_: object) -> None:
    raise _OutOfTime


def _within_limits(render: Callable[[], T]) -> T:
    """Calls `render`, and raises ValueError if it takes too much time or memory.

    While a template renders, no timeout can fire and no signal is acted on, so it needs a limit of its own.
    The system refuses the memory, so no filter or method has to be foreseen.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    signal.signal(signal.SIGVTALRM, _raise_out_of_time)
    try:
        try:
            lowered = _lowered_memory_limit(soft)
            if lowered != soft:
                resource.setrlimit(resource.RLIMIT_DATA, (lowered, hard))
            signal.setitimer(signal.ITIMER_VIRTUAL, limits.TEMPLATE_SECONDS, 0.1)
            return render()
        finally:
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            finally:
                resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
    except _OutOfTime:
        limit = f"{limits.TEMPLATE_SECONDS}s of work"
    except MemoryError:
        limit = f"{limits.in_mib(limits.TEMPLATE_MEMORY_BYTES)} of memory"
    # Out here the error holds on to none of the template's values, and the next template does not add to them.
    gc.collect()
    raise ValueError(f"it passes the limit of {limit}")


def _lowered_memory_limit(current_limit: int) -> int:
    """Returns the memory in use plus one template's share. Without /proc, the limit stays as it is."""
    statm = _open_statm()
    if statm is None:
        return current_limit
    data_pages = int(os.pread(statm, 256, 0).split()[5])
    allowed = data_pages * resource.getpagesize() + limits.TEMPLATE_MEMORY_BYTES
    if current_limit == resource.RLIM_INFINITY:
        return allowed
    return min(current_limit, allowed)


@cache
def _open_statm() -> int | None:
    with suppress(OSError):
        return os.open("/proc/self/statm", os.O_RDONLY)
    return None

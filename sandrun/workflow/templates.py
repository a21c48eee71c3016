"""Renders a workflow's templates. Jinja is imported only when there is one."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from sandrun.errors import Failure, TemplateError
from sandrun.workflow.allowance import within_allowance
from sandrun.workflow.document import Location
from sandrun.workflow.literal_text import comment_starts
from sandrun.workflow.values import Escape, describe

if TYPE_CHECKING:
    from sandrun.workflow.jinja import Compiled

Read = tuple[str, ...]
"""A name that a template reads and the fixed keys after it."""

_PLAIN_READ = re.compile(
    r"(?<!\$)\{\{ *((?:inputs|nodes|env|run|item|index|iteration|worktree)(?:\.[A-Za-z_]\w*(?:-\w+)*){0,8}) *\}\}",
    re.ASCII,
)


def is_template(source: str) -> bool:
    return "{{" in source or "{%" in source or ("{#" in source and bool(comment_starts(source)))


def as_template(expression: str) -> str:
    """`when`, `until` and `for_each` take a bare expression too."""
    return expression.strip() if is_template(expression) else f"{{{{ {expression} }}}}"


def strings_in(value: Any, location: Location = ()) -> Iterator[tuple[Location, str]]:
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
        self._hyphenated = frozenset(name for name in names if "-" in name)
        self._compiled: dict[str, Compiled] = {}
        self._reads: dict[str, frozenset[Read]] = {}

    def compile(self, source: str) -> "Compiled":
        if source not in self._compiled:
            from sandrun.workflow.jinja import Compiled

            self._compiled[source] = Compiled(source, self._hyphenated)
        return self._compiled[source]

    def reads(self, source: str) -> frozenset[Read]:
        """Raises ValueError for a template that is not well formed."""
        if not is_template(source):
            return frozenset()
        if source not in self._reads:
            self._reads[source] = self._plain_reads(source) or self.compile(source).reads
        return self._reads[source]

    def _plain_reads(self, source: str) -> frozenset[Read] | None:
        """Most templates only put values into a text. Parsing those would be most of the time to check a file."""
        if "{" in _PLAIN_READ.sub("", source):
            return None
        reads = frozenset(tuple(chain.split(".")) for chain in _PLAIN_READ.findall(source))
        has_minus = any("-" in key and key not in self._hyphenated for read in reads for key in read)
        return None if has_minus else reads


class Renderer:
    """Templates and the names that they may read. `what` is the key being rendered, for the error."""

    def __init__(self, templates: Templates, names: Mapping[str, Any]) -> None:
        self._templates, self._names = templates, names

    def text(self, source: str, what: str, escape: Escape | None = None) -> str:
        return str(self._render(source, what, lambda compiled: compiled.text(self._names, escape)))

    def value(self, source: Any, what: str) -> Any:
        if isinstance(source, dict):
            return {self.text(key, what): self.value(item, what) for key, item in source.items()}
        if isinstance(source, list):
            return [self.value(item, what) for item in source]
        if not isinstance(source, str):
            return source
        return self._render(source, what, lambda compiled: compiled.value(self._names))

    def _render(self, source: str, what: str, render: Callable[["Compiled"], Any]) -> Any:
        if not is_template(source):
            return str(source)
        try:
            return within_allowance(lambda: render(self._templates.compile(source)))
        except Exception as error:
            error.__traceback__ = None  # Its frames hold the template's values, and a handled failure is kept.
            reason = error.info.message if isinstance(error, Failure) else str(error) or type(error).__name__
        raise TemplateError(f"in `{what}`: {reason}")

    def variables(self, sources: Mapping[str, str]) -> dict[str, str]:
        return {name: self.text(source, f"env.{name}") for name, source in sources.items()}

    def condition(self, source: str, what: str) -> bool:
        value = self.value(as_template(source), what)
        if not isinstance(value, bool):
            fix = "compare it with something, as in `x == 'yes'`"
            raise TemplateError(f"`{what}` must give true or false, but gave {describe(value)}; {fix}")
        return value

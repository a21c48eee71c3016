"""`{% include %}` in a prompt file. The text is put in place at load, so checks and a resume see the whole prompt."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from sandrun import limits
from sandrun.disk import has_git_data
from sandrun.text import canonical_path
from sandrun.workflow.literal_text import comment_starts
from sandrun.workflow.templates import Templates

_OPENING = re.compile(r"\{[{%#]")
_INCLUDE = re.compile(r"""\{%([-+]?)\s*include\s*(?:"([^"\n]+)"|'([^'\n]+)')\s*[-+]?%\}""")
_RAW = re.compile(r"\{%[-+]?\s*raw\s*-?%\}")
_END_OF_RAW = re.compile(r"\{%[-+]?\s*endraw\s*[-+]?%\}")
_STRING_OR_END = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|([%}]\})""", re.DOTALL)


class Includes:
    """For one prompt file."""

    def __init__(self, prompt: Path, read: Callable[[Path], str], templates: Templates) -> None:
        self._prompt, self._read, self._templates = prompt, read, templates
        self.texts: dict[Path, str] = {}
        """The included files, each with its own includes in place."""
        self.characters = 0
        """Of the files as they are written. An include takes work even if it adds no text."""

    def expand(self, workflows: list[Path]) -> str:
        """`workflows` are the files that led to the prompt. Raises ValueError."""
        if "include" not in (text := self._read(self._prompt)):
            return text
        self._projects = [_project_of(each.parent.resolve()) for each in (*workflows, self._prompt)]
        return self._expand(self._prompt, [self._prompt.resolve()])

    def _expand(self, file: Path, chain: list[Path]) -> str:
        text, pieces, done, size = self._read(file), [""], 0, 0
        self.characters += len(text)
        if self.characters > limits.YAML_CHARACTERS:
            raise ValueError(f"{file}, past the limit of {limits.in_mib(limits.YAML_CHARACTERS)} of included files")
        if (tags := list(_include_tags(text))) or chain[1:]:
            self._check_syntax(file, text)
        for tag in tags:
            try:
                included = self._included(file.parent / (tag[2] or tag[3]), chain)
            except ValueError as error:
                line = text.count("\n", 0, tag.start()) + 1
                raise ValueError(f"{file}:{line} includes {error}") from None
            before = text[done : tag.start()]
            pieces += [before.rstrip() if tag[1] == "-" else before, included]
            done = tag.end()
            while tag[0].endswith("-%}") and text[done : done + 1].isspace():
                done += 1
            if (size := size + len(included)) + len(text) > limits.FILE_BYTES:
                raise ValueError(f"{file}: with its includes it passes the limit of {limits.in_mib(limits.FILE_BYTES)}")
        return "".join([*pieces, text[done:]])

    def _included(self, file: Path, chain: list[Path]) -> str:
        if "\0" in str(file):
            raise ValueError("a name that holds a null character")
        real = Path(os.path.realpath(file))
        if ".git" in real.parts or not any(map(real.is_relative_to, self._projects)):
            raise ValueError(f"{file}, but {real} is not among the files of the project {self._projects[0]}")
        if real in chain:
            raise ValueError(f"{file} again, which makes a cycle")
        if len(chain) > limits.FILE_DEPTH:
            raise ValueError(f"{file}, deeper than the limit of {limits.FILE_DEPTH} files")
        if (path := canonical_path(file)) not in self.texts:
            try:
                self._read(file)
            except ValueError as error:
                raise ValueError(f"{file}, which {error} (the path is relative to the including file)") from None
            self.texts[path] = _self_contained(self._expand(file, [*chain, real]))
        return self.texts[path]

    def _check_syntax(self, file: Path, text: str) -> None:
        """Each file by itself, so that the line in a message is its own."""
        try:
            self._templates.reads(_INCLUDE.sub(lambda tag: " " + "\n" * tag[0].count("\n"), text))
        except ValueError as error:
            raise ValueError(f"{file}: invalid template: {error}") from None


def _self_contained(text: str) -> str:
    """As in Jinja, what it sets stays its own, and a brace at its end opens no tag."""
    text = text[:-1] + "{{ '{' }}" if text.endswith("{") else text
    return "{% with %}" + text + "{% endwith %}" if re.search(r"\{%[-+]?\s*(set|macro)", text) else text


def _project_of(folder: Path) -> Path:
    """Its repository, or outside any, itself."""
    return next((each for each in (folder, *folder.parents) if has_git_data(each)), folder)


def _include_tags(text: str) -> Iterator[re.Match[str]]:
    """Those outside comments, raw blocks and other tags."""
    comments, at = comment_starts(text), 0
    while opening := _OPENING.search(text, at):
        start, at = opening.span()
        end: re.Match[str] | None
        if opening[0] == "{#":
            at = text.index("#}", at) if start in comments else at
            continue
        if end := _INCLUDE.match(text, start):
            yield end
        elif _RAW.match(text, start):
            end = _END_OF_RAW.search(text, at)
        else:
            end = next((each for each in _STRING_OR_END.finditer(text, at) if each[1]), None)
        if end is None:
            return
        at = end.end()

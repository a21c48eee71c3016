"""`{% include %}` in a prompt file. The text is put in place at load, so checks and a resume see the whole prompt."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from sandrun import limits
from sandrun.disk import has_git_data
from sandrun.text import canonical_path
from sandrun.workflow.templates import Templates, comment_starts

_OPENING = re.compile(r"\{[{%#]")
_INCLUDE = re.compile(r"""\{%(?P<trim>[-+]?)\s*include\s*(?P<quoted>"[^"\n]+"|'[^'\n]+')\s*[-+]?%\}""")
_RAW = re.compile(r"\{%[-+]?\s*raw\s*-?%\}")
_END_OF_RAW = re.compile(r"\{%[-+]?\s*endraw\s*[-+]?%\}")
_STRING_OR_END = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|(?P<end>[%}]\})""", re.DOTALL)


class Includes:
    """Expands the includes of one prompt file."""

    def __init__(self, prompt: Path, read: Callable[[Path], str], templates: Templates) -> None:
        self._prompt = prompt
        self._read = read
        self._templates = templates
        self._projects: list[Path] = []
        """The folders from which a file may be included."""
        self.texts: dict[Path, str] = {}
        """The included files, each with its own includes in place."""
        self.characters = 0
        """The size of the files as they are written. An include takes work even if it adds no text."""

    def expand(self, workflows: list[Path]) -> str:
        """Returns the whole prompt, or raises ValueError. `workflows` are the files that led to the prompt."""
        text = self._read(self._prompt)
        if "include" not in text:
            return text
        self._projects = [_project_of(each.parent.resolve()) for each in (*workflows, self._prompt)]
        return self._expand(self._prompt, [self._prompt.resolve()])

    def _expand(self, file: Path, chain: list[Path]) -> str:
        """Returns the file's text with its includes in place.

        `chain` has the real paths of the files that are being expanded, from the prompt down to this one.
        """
        text = self._read(file)
        self.characters += len(text)
        if self.characters > limits.YAML_CHARACTERS:
            raise ValueError(f"{file}, past the limit of {limits.in_mib(limits.YAML_CHARACTERS)} of included files")
        tags = list(_include_tags(text))
        if tags or len(chain) > 1:
            self._check_syntax(file, text)
        pieces = []
        position = 0
        size = len(text)
        for tag in tags:
            try:
                included = self._included(file.parent / tag["quoted"][1:-1], chain)
            except ValueError as error:
                line = text.count("\n", 0, tag.start()) + 1
                raise ValueError(f"{file}:{line} includes {error}") from None
            before = text[position : tag.start()]
            if tag["trim"] == "-":
                before = before.rstrip()
            pieces += [before, included]
            position = tag.end()
            while tag[0].endswith("-%}") and text[position : position + 1].isspace():
                position += 1
            size += len(included)
            if size > limits.FILE_BYTES:
                raise ValueError(f"{file}: with its includes it passes the limit of {limits.in_mib(limits.FILE_BYTES)}")
        return "".join([*pieces, text[position:]])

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
        path = canonical_path(file)
        if path not in self.texts:
            try:
                self._read(file)
            except ValueError as error:
                raise ValueError(f"{file}, which {error} (the path is relative to the including file)") from None
            self.texts[path] = _self_contained(self._expand(file, [*chain, real]))
        return self.texts[path]

    def _check_syntax(self, file: Path, text: str) -> None:
        """Raises ValueError if one file, without its includes, is no valid template. The error's line is its own."""
        without_includes = _INCLUDE.sub(lambda tag: " " + "\n" * tag[0].count("\n"), text)
        try:
            self._templates.reads(without_includes)
        except ValueError as error:
            raise ValueError(f"{file}: invalid template: {error}") from None


def _self_contained(text: str) -> str:
    """Wraps an included text so that, as in Jinja, its variables stay its own and a final brace opens no tag."""
    if text.endswith("{"):
        text = text.removesuffix("{") + "{{ '{' }}"
    if re.search(r"\{%[-+]?\s*(set|macro)", text):
        text = "{% with %}" + text + "{% endwith %}"
    return text


def _project_of(folder: Path) -> Path:
    """Returns the top of the folder's repository, or the folder itself if it is in none."""
    for each in (folder, *folder.parents):
        if has_git_data(each):
            return each
    return folder


def _include_tags(text: str) -> Iterator[re.Match[str]]:
    """Yields the include tags that lie outside comments, raw blocks and other tags."""
    comments = comment_starts(text)
    position = 0
    while opening := _OPENING.search(text, position):
        start, position = opening.span()
        if opening[0] == "{#":
            if start in comments:
                position = text.index("#}", position)
            continue
        end = _INCLUDE.match(text, start)
        if end:
            yield end
        elif _RAW.match(text, start):
            end = _END_OF_RAW.search(text, position)
        else:
            end = _end_of_tag(text, position)
        if end is None:
            return
        position = end.end()


def _end_of_tag(text: str, position: int) -> re.Match[str] | None:
    for found in _STRING_OR_END.finditer(text, position):
        if found["end"]:
            return found
    return None

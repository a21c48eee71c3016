"""Keeps an `@name` in a value from attaching a file, and leaves every other `@` as it is.

What a mention names may run on into the text after its value. So each is first marked, as its value is
rendered, and is judged once the whole prompt is there.
"""

import os
import re
from collections.abc import Callable

from sandrun.light_dataclasses import light_dataclass

Exists = Callable[[str], bool]
"""Whether there is anything at a path that is relative to the CLI's folder."""

_MARK = "\udbff"  # Half of a surrogate pair, which no text holds.
_LONGEST_NAME = 256


@light_dataclass
class Mentions:
    """How one CLI finds mentions in a prompt."""

    start: str
    """A pattern for an `@` that may begin one."""
    may_attach: Callable[[str, Exists], bool] = lambda name, exists: True
    """It is given the text after the `@`, as far as that can matter."""

    def mark(self, value: str) -> str:
        return re.sub(self.start, f"{_MARK}@", value) if "@" in value else value

    def escape_marked(self, prompt: str, exists: Exists) -> str:
        first, *rest = prompt.split(f"{_MARK}@")
        whole, pieces = "@".join([first, *rest]), [first]
        start, position = re.compile(self.start), len(first)
        for piece in rest:
            name = whole[position + 1 : position + 1 + _LONGEST_NAME]
            is_live = start.match(whole, position) and self.may_attach(name, exists)
            pieces += ["\\@" if is_live else "@", piece]
            position += 1 + len(piece)
        return "".join(pieces)


def _claude_may_attach(text: str, exists: Exists) -> bool:
    """It takes a file or folder, a subagent, or an MCP server's resource, which is written `server:uri`."""
    word = re.split(r"[ \t\r\n]", text)[0]
    if len(word) == _LONGEST_NAME or word.startswith("agent-") or re.search(r":\S", word):
        return True
    if text.startswith('"'):
        word, closing_quote, _ = text[1:].partition('"')
        if not closing_quote or word.endswith("(agent)"):
            return True
    # It drops a range of lines and the punctuation at the end, so the name may stop at any such sign.
    names = {word, *(word[: sign.start()] for sign in re.finditer(r"[^\w./-]|[^\0-\x7f]", word))}
    names |= {name.rstrip("./-") for name in names}
    paths = {os.path.normpath(name.strip()) for name in names if name.strip()}
    return any(path.startswith(("/", "~", "..")) or exists(path) for path in paths)


CLAUDE = Mentions(r"(?<![^\s\ufeff\u3002\u3001\uff1f\uff01])@(?=@*[^\s@]|@*\Z)", _claude_may_attach)
# gemini attaches any file in its workspace whose name merely holds the word, so no word is known to be safe.
GEMINI = Mentions(r"(?<!\\)@(?![ \t\r\n,;!?()\[\]{}'`])")

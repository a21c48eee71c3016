"""What a node changed, as a unified diff for people to read."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from sandrun.git.calls import Git, nul_separated
from sandrun.git.lines import Edit
from sandrun.text import from_bytes, plural, to_bytes

_PLAIN_DIFF = ("--no-index", "--no-color", "--no-ext-diff", "--no-textconv", "--text", "--unified=3")


class Diffs:
    def __init__(self, git: Git, mask: Callable[[bytes], bytes]) -> None:
        self._git, self._mask = git, mask
        self._filtered: dict[tuple[str, str], bool] = {}

    async def of(self, edits: Sequence[Edit], total: int, scratch: Path) -> str:
        """`edits` are the first of `total` changed files. `scratch` is a private folder to work in."""
        await self._find_filtered(edits)
        reasons = [self._why_not_shown(each) for each in edits]
        hunks = await self._hunks({n: each for n, each in enumerate(edits) if not reasons[n]}, scratch)
        headings = (from_bytes(self._mask(to_bytes(heading))) for heading in map(_heading, edits, reasons))
        parts = [heading + hunks.get(n, "") for n, heading in enumerate(headings)]
        if more := total - len(edits):
            parts.append(f"# Not shown: {plural(more, 'more file')}.\n")
        return "".join(parts)

    async def _find_filtered(self, edits: Sequence[Edit]) -> None:
        """A filter such as git-crypt's keeps a file's text out of the repository, so it stays out of a diff too."""
        repository = edits[0].change.repository
        if paths := [each.change.path for each in edits if (repository, each.change.path) not in self._filtered]:
            asked = ("check-attr", "-z", "--stdin", "filter")
            fields = (await self._git.run(repository, *asked, stdin=nul_separated(paths), access="read")).fields
            for path, value in zip(fields[::3], fields[2::3], strict=True):
                self._filtered[repository, path] = value not in ("unspecified", "unset")

    def _why_not_shown(self, edit: Edit) -> str | None:
        change = edit.change
        if self._filtered.get((change.repository, change.path)):
            return "git stores it through a filter"
        if edit.is_against_commit and change.before and not change.committed:
            return "its earlier text is not known"
        if (change.before and edit.old is None) or (change.after and edit.new is None):
            return "it is too large, or no plain file"
        return "it is binary" if any(b"\0" in text for text in (edit.old, edit.new) if text) else None

    async def _hunks(self, edits: dict[int, Edit], scratch: Path) -> dict[int, str]:
        """The texts are masked first, as a diff would cut a secret of several lines apart."""
        if not edits:
            return {}
        with TemporaryDirectory(dir=scratch) as folder:
            for side in ("old", "new"):
                Path(folder, side).mkdir()
                for number, edit in edits.items():
                    text = self._mask(getattr(edit, side) or b"").replace(b"\r\n", b"\n")
                    Path(folder, side, str(number)).write_bytes(text)
            answer = await self._git.run(folder, "diff", *_PLAIN_DIFF, "old", "new", may_exit=(0, 1))
        _, *found = re.split(r"(?m)^diff --git .*/(\d+)\n(?:[^@].*\n)*", from_bytes(answer.data))
        return dict(zip(map(int, found[::2]), found[1::2], strict=True))


def _heading(edit: Edit, why_not_shown: str | None) -> str:
    change = edit.change
    old, new = (name if name.isprintable() else json.dumps(name) for name in (f"a/{change.path}", f"b/{change.path}"))
    lines = [f"diff --git {old} {new}"]
    if not (change.before and change.after):
        mode = "100755" if (change.before or change.after or "").startswith("100755") else "100644"
        lines.append(f"{'new' if change.after else 'deleted'} file mode {mode}")
    if why_not_shown:
        lines.append(f"# Not shown: {why_not_shown}.")
    elif edit.is_against_commit:
        lines.append("# Against the last commit, so with the changes that the file had before.")
    lines += [f"--- {old if change.before else '/dev/null'}", f"+++ {new if change.after else '/dev/null'}"]
    return "".join(f"{line}\n" for line in lines)

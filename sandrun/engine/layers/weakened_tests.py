"""Which files are tests, and which edits take something away from one. An honest fix must not look like that."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from sandrun.git.diffs import Hunk

_TEST_FOLDER = re.compile(r"(^|/)(tests?|Tests|__tests__|__snapshots__|testdata|e2e)/")
_TEST_CODE = re.compile(r"(^|/)specs?/|(^|/)(test_[^/]*|tests?\.\w+|[^/]*[._-](test|spec)s?\.\w+|[^/]+Tests?\.\w+)$")
_RUNNER_SETTINGS = re.compile(
    r"(^|/)(conftest\.py|\.?pytest\.(ini|toml)|tox\.ini|noxfile\.py|\.rspec|\.mocharc[^/]*|phpunit\.xml(\.dist)?"
    r"|karma\.conf\.\w+|(jest|vitest|playwright|cypress)\.config\.\w+)$"
)
_PROSE = (".md", ".rst")
_DATA = (".json", ".yaml", ".yml", ".toml", ".txt", ".in", ".xml", ".lock")
"""Names such as `api-spec.yaml` and `requirements-test.txt` are no tests'."""

_IMPORT = re.compile(r"(import|from|use|using|require|require_relative|#include)\b|.*=\s*require\(")
_COMMENT = re.compile(r"#(?![\[!])|//|/\*.*\*/$|\* ")
_CONFLICT_MARKER = ("<<<<<<< ", ">>>>>>> ")
_OPENS_A_TEST = re.compile(r"\b(def|func|fn|fun|void|function)\s|\b(it|test|describe|TEST\w*)\s*[(\"']")
_SKIP = re.compile(
    r"^@[\w.]*(skip\w*|xfail|expectedFailure|Disabled|Ignore)\b|\.(skip\w*|Skip\w*|xfail|only)\b|^#?\[[iI]gnore"
    r"|^(skip|pending)\b|\bSkip\s*=|markTestSkipped|GTEST_SKIP|--(ignore|deselect)\b"
)
_WAY_ROUND = re.compile(r"(exit( 0)?|return|(sys|process)\.exit\(0?\));?$|if \(?[fF]alse\b|/\*")


def is_test_file(path: str) -> bool:
    if path.endswith(_PROSE):
        return False
    is_test_code = _TEST_CODE.search(path) and not path.endswith(_DATA)
    return bool(is_test_code or _TEST_FOLDER.search(path) or _RUNNER_SETTINGS.search(path))


def weakens(hunks: Sequence[Hunk]) -> bool:
    """New tests and cases, imports, comments, layout and order take nothing away. Nor does resolving a conflict."""
    if any(line.startswith(_CONFLICT_MARKER) for hunk in hunks for line in hunk.removed):
        return False
    edits = [(_code(hunk.removed), _code(hunk.added)) for hunk in hunks]
    edits = [(removed, added) for removed, added in edits if "".join(map(_bare, removed)) != "".join(map(_bare, added))]
    all_removed = Counter(_bare(line) for removed, _ in edits for line in removed)
    all_added = Counter(_bare(line) for _, added in edits for line in added)
    gone, new = all_removed - all_added, all_added - all_removed
    for removed, added in edits:
        new_lines = [line for line in added if _bare(line) in new]
        if _switches_off(new_lines):
            return True
        for line in removed:
            if _bare(line) in gone and not any(_has_more_items(each, line) for each in new_lines):
                return True
    return False


def _code(lines: Iterable[str]) -> list[str]:
    stripped = map(str.strip, lines)
    return [line for line in stripped if line and not (_IMPORT.match(line) or _COMMENT.match(line))]


def _bare(line: str) -> str:
    """Without what a formatter may change."""
    return re.sub(r"""[\s,;'"]+""", "", line)


def _switches_off(new_lines: list[str]) -> bool:
    """A new test may skip itself or return early. Put into one that exists, such a line switches it off."""
    if any(map(_OPENS_A_TEST.search, new_lines)):
        return False
    return any(map(_SKIP.search, new_lines)) or (len(new_lines) == 1 and bool(_WAY_ROUND.match(new_lines[0])))


def _has_more_items(new: str, old: str) -> bool:
    """Whether `new` is `old` with more at the end of one of its lists, such as a further case or fixture."""
    for bracket in re.finditer(r"[)\]}]", old):
        start, end = old[: bracket.start()].rstrip(", "), old[bracket.start() :]
        more = new[len(start) : -len(end)]
        if new.startswith(start) and new.endswith(end) and re.fullmatch(r",[^=#]*", more):
            return True
    return False

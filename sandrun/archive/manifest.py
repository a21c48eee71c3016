"""`manifest.json`: which run an archive holds, where it lay, and how its git trees stood."""

import json
from collections.abc import Callable
from dataclasses import astuple
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from sandrun.archive.paths import is_branch, is_commit, is_content, is_inside, refuse
from sandrun.records.imports import Origin

FORMAT = 2


def _must(holds: Callable[[Any], bool]) -> AfterValidator:
    def check(value: object) -> object:
        if not holds(value):
            raise ValueError
        return value

    return AfterValidator(check)


Inside = Annotated[str, _must(is_inside)]
Absolute = Annotated[str, _must(lambda path: path.startswith("/"))]
Branch = Annotated[str, _must(is_branch)]
Commit = Annotated[str, _must(is_commit)]
Content = Annotated[str, _must(is_content)]


class Tree(BaseModel):
    """The checkout or a worktree. Its uncommitted files lie under `trees/N`, by its place in the list."""

    worktree: Inside | None
    """Its folder among the run's worktrees. None is the checkout."""
    branch: Branch | None
    commit: Commit | None
    deleted: list[Inside] = []
    staged: list[Inside] = []
    unindexed: list[Inside] = []
    """Those whose removal is staged."""
    private: list[Inside] = []
    """Left out on purpose, so that a resume does not take their absence for a change."""
    ignored: list[Inside] = []
    """What git ignores and the run has written, such as installed packages."""


class ListedSnapshot(BaseModel):
    worktree: Inside | None
    """As in a `Tree`."""
    id: Commit
    """The one that the record has for it."""
    commit: Commit | None
    files: dict[Inside, Content | None]
    """Those that differ from the commit. None is one that is deleted."""
    unread: list[Inside] = []
    """Those that it knows only by their size and time, and that nothing had touched by the time of the export."""


class Manifest(BaseModel):
    format: int = FORMAT
    run_id: Annotated[str, Field(pattern=r"^[0-9a-f]{1,64}$")]
    root: Absolute
    """The top of the checkout, or the run's directory if that is in none."""
    home: Absolute
    origin: Annotated[Origin, _must(lambda origin: all(path.startswith("/") for path in astuple(origin)))]
    is_in_git: bool
    anchors: list[Commit] = []
    """Any clone of the repository that can take the run has one of these."""
    branches: dict[Branch, Commit] = {}
    trees: list[Tree] = []
    snapshots: list[ListedSnapshot] = []
    not_masked: list[str] = []

    @property
    def commits(self) -> set[str]:
        """Those that an import needs."""
        of_trees = {tree.commit for tree in self.trees if tree.commit}
        of_snapshots = {snapshot.commit for snapshot in self.snapshots if snapshot.commit}
        return {*self.branches.values(), *of_trees, *of_snapshots}

    def encode(self) -> bytes:
        return json.dumps(self.model_dump(), indent=1).encode()


def parse_manifest(data: bytes) -> Manifest:
    """Raises RecordAccessError."""
    try:
        fields = json.loads(data)
        if fields["format"] > FORMAT:
            refuse("a later sandrun wrote it; upgrade to import it")
        return Manifest.model_validate(fields)
    except ValidationError as error:
        refuse(f"its manifest has a wrong {ascii('.'.join(map(str, error.errors()[0]['loc'])))[:200]}")
    except (ValueError, KeyError, TypeError, RecursionError):
        refuse("its manifest is damaged")

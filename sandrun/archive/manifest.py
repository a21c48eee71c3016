"""`manifest.json`, which says which run an archive holds, where that run lay, and what state its git trees were in."""

import json
from collections.abc import Callable
from dataclasses import astuple
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from sandrun.archive.paths import is_branch, is_commit, is_content, is_inside, refuse
from sandrun.records.side_files import Origin

FORMAT = 2


def _satisfying(is_valid: Callable[[Any], bool]) -> AfterValidator:
    def check(value: object) -> object:
        if not is_valid(value):
            raise ValueError
        return value

    return AfterValidator(check)


Inside = Annotated[str, _satisfying(is_inside)]
Absolute = Annotated[str, _satisfying(lambda path: path.startswith("/"))]
Branch = Annotated[str, _satisfying(is_branch)]
Commit = Annotated[str, _satisfying(is_commit)]
Content = Annotated[str, _satisfying(is_content)]


class Tree(BaseModel):
    """The checkout or a worktree. Its uncommitted files lie under `trees/N`, where N is its index in the manifest."""

    worktree: Inside | None
    """The name of its folder among the run's worktrees, or None for the checkout."""
    branch: Branch | None
    commit: Commit | None
    deleted: list[Inside] = []
    staged: list[Inside] = []
    unindexed: list[Inside] = []
    """The files whose removal is staged."""
    private: list[Inside] = []
    """The files that were left out on purpose. They are listed so that a resume does not take that for a change."""
    ignored: list[Inside] = []
    """The paths that the run wrote and git ignores, such as installed packages. They stay behind too."""


class ListedSnapshot(BaseModel):
    """A snapshot of a tree, as the list of the files that differ from its commit."""

    worktree: Inside | None
    """The name of its tree, as in `Tree`."""
    id: Commit
    """The id that the record has for the snapshot."""
    commit: Commit | None
    files: dict[Inside, Content | None]
    """The content of each file, or None for one that is deleted."""
    unread: list[Inside] = []
    """The files that the snapshot knows only by size and time, and that were still untouched at the export."""


class Manifest(BaseModel):
    format: int = FORMAT
    run_id: Annotated[str, Field(pattern=r"^[0-9a-f]{1,64}$")]
    root: Absolute
    """The top of the checkout, or the run's directory if that is in none."""
    home: Absolute
    origin: Annotated[Origin, _satisfying(lambda origin: all(path.startswith("/") for path in astuple(origin)))]
    is_in_git: bool
    anchors: list[Commit] = []
    """Commits that identify the repository. Any clone that can take the run has at least one of them."""
    branches: dict[Branch, Commit] = {}
    taken_over: list[Absolute] = []
    """The worktrees that lie in the folders of other runs. An import puts them among the run's own."""
    trees: list[Tree] = []
    snapshots: list[ListedSnapshot] = []
    not_masked: list[str] = []

    @property
    def commits(self) -> set[str]:
        """The commits that an import needs."""
        of_trees = {tree.commit for tree in self.trees if tree.commit}
        of_snapshots = {snapshot.commit for snapshot in self.snapshots if snapshot.commit}
        return {*self.branches.values(), *of_trees, *of_snapshots}

    def encode(self) -> bytes:
        return json.dumps(self.model_dump(), indent=1).encode()


def parse_manifest(data: bytes) -> Manifest:
    """Returns the manifest, or raises RecordAccessError."""
    try:
        fields = json.loads(data)
        if fields["format"] > FORMAT:
            refuse("a later sandrun wrote it; upgrade to import it")
        return Manifest.model_validate(fields)
    except ValidationError as error:
        key = ".".join(str(step) for step in error.errors()[0]["loc"])
        refuse(f"its manifest has a wrong {ascii(key)[:200]}")
    except (ValueError, KeyError, TypeError, RecursionError):
        refuse("its manifest is damaged")

"""What a sandbox is shown of a git repository: enough to work, and nothing that git would later run outside.

There are three levels of access, `for_reading`, `for_committing` and `for_updating`. In none of them can the sandbox
write git's config or hooks, or a file that tells git where to find those. An earlier sandbox may have written anything
into its own folder, so no pointer is followed until it is known to be the repository's own.
"""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sandrun.git.calls import Git
from sandrun.git.layout import Layout, follow_pointer, layout_of, repository_of
from sandrun.git.sandbox_writes import written_folders
from sandrun.process.spawn import inherited
from sandrun.sandbox.installations import is_within
from sandrun.sandbox.spec import Mount, Sandbox, bind_mounts, home, tmpfs

RUNNERS_FOLDER = "sandrun"
"""The runner's folder among git's data. The runner acts on what it holds, so it is never writable inside."""

# These keys shape a commit. The rest of the user's global config stays hidden, as it may hold credentials.
_KEYS_PASSED_ON = (
    r"(user|author|committer)\.(name|email)|core\.(autocrlf|eol|excludesfile|attributesfile|hookspath)"
    r"|filter\..*|init\.defaultbranch|safe\.directory"
)
_VARIABLES_PASSED_ON = r"GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL)|EMAIL|GIT_CONFIG_NOSYSTEM"
_GLOBAL_FILES = {"core.excludesfile": "ignore", "core.attributesfile": "attributes"}
# The signing key stays outside, where sandrun signs the commits afterwards.
_FIXED_CONFIG = {"gc.auto": "0", "maintenance.auto": "false", "commit.gpgsign": "false"}


@dataclass(eq=False, repr=False)
class GitSettings:
    """What the sandbox needs to know of one tree's git config."""

    env: dict[str, str]
    global_files: list[Path]
    """The user's global lists of ignored files and attributes."""
    config_and_hooks: list[Path]
    """The config files and hooks that decide what git runs, wherever they lie."""


async def read_settings(git: Git, tree: Path) -> GitSettings:
    fields = (await git.run(tree, "config", "--list", "-z", "--show-scope", "--show-origin")).fields
    values: dict[str, str] = {}
    scopes: dict[str, str] = {}
    config_files = []
    for scope, origin, entry in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
        key, _, value = entry.partition("\n")
        if origin != "command line:":  # Those are our own, which switch the hooks off.
            values[key] = value
            scopes[key] = scope
        if origin.startswith("file:"):
            config_files.append(tree / origin.removeprefix("file:"))

    passed_on = {key: values[key] for key in values if scopes[key] == "global" and re.fullmatch(_KEYS_PASSED_ON, key)}
    global_files = []
    default_folder = Path(inherited().get("XDG_CONFIG_HOME") or Path.home() / ".config", "git")
    for key, default_name in _GLOBAL_FILES.items():
        file = Path(os.path.expanduser(passed_on.get(key) or default_folder / default_name))
        if file.is_absolute() and file.is_file() and scopes.get(key, "global") == "global":
            global_files.append(file)
            passed_on[key] = str(file)

    hooks = _hook_paths(tree / os.path.expanduser(values.get("core.hookspath", ".git/hooks")))
    config_and_hooks = [*config_files, *hooks, *await _submodule_pointers(git, tree)]
    return GitSettings(_variables_for({**passed_on, **_FIXED_CONFIG}), global_files, config_and_hooks)


def _variables_for(config: dict[str, str]) -> dict[str, str]:
    env = {name: value for name, value in inherited().items() if re.fullmatch(_VARIABLES_PASSED_ON, name)}
    env["GIT_CONFIG_COUNT"] = str(len(config))
    for number, (key, value) in enumerate(config.items()):
        env[f"GIT_CONFIG_KEY_{number}"] = key
        env[f"GIT_CONFIG_VALUE_{number}"] = value
    return env


def _hook_paths(folder: Path) -> list[Path]:
    paths = [folder, *folder.glob("*")]
    if folder.name == "_":  # These are husky's stubs, which run the scripts in the folder above.
        paths.append(folder.parent)
    return paths


async def _submodule_pointers(git: Git, tree: Path) -> list[Path]:
    """Returns each submodule's `.git`, or its folder if it has none. git reads the config that those lead to."""
    if not (tree / ".gitmodules").is_file():
        return []
    listing = await git.config(tree, "-z", "--file=.gitmodules", "--get-regexp", r"\.path$")
    paths = []
    for entry in listing.fields:
        folder = tree / entry.partition("\n")[2]
        if (folder / ".git").exists():
            paths.append(folder / ".git")
        else:
            paths.append(folder)
    return paths


def trusted_layout(tree: Path, records: Path) -> Layout | None:
    """Finds git's data, but only if the repository really owns `tree`: a sandbox may have written a `.git` there."""
    try:
        layout = layout_of(tree)
        if layout.own == tree / ".git":
            return Layout(layout.own, layout.own)
        if layout.own.parent == layout.common / "worktrees":
            points_back = follow_pointer(layout.own / "gitdir").resolve() == tree / ".git"
            return layout if points_back else None
        if _is_separate_git_dir(layout) and not _may_be_planted(tree / ".git", records):
            return layout
    except OSError:
        return None
    if _is_submodule(tree, layout, records):
        return layout
    return None


def _is_separate_git_dir(layout: Layout) -> bool:
    """Recognises a folder from `--separate-git-dir`, whose config says that it is not bare, and names no tree."""
    if layout.own != layout.common or ".git" in layout.own.parts:
        return False
    config = (layout.own / "config").read_bytes()
    return bool(re.search(rb"(?m)^\s*bare = false", config)) and not re.search(rb"(?m)^\s*worktree =", config)


def _is_submodule(tree: Path, layout: Layout, records: Path) -> bool:
    outer = repository_of(tree.parent)
    if not outer:
        return False
    superproject = trusted_layout(Path(outer), records)
    if superproject is None:
        return False
    return layout.own == layout.common and layout.own.is_relative_to(superproject.common)


def _may_be_planted(path: Path, records: Path) -> bool:
    """Tells whether a sandbox could have written a path among git's data.

    A writable folder's own `.git` is safe, unless that is listed as written too.
    """
    return any(is_within(path, [each]) and not is_within(path, [each / ".git"]) for each in written_folders(records))


def unguarded_git_data(declared: Iterable[Mount], mounts: Iterable[Mount]) -> list[Mount]:
    """Returns each `.git` at the top of a writable `declared` folder that a sandbox with `mounts` could write."""
    guarded = {mount.target for mount in mounts if not mount.writable}
    unguarded = []
    for mount in declared:
        if mount.writable and mount.source and mount.source.is_dir() and mount.target / ".git" not in guarded:
            unguarded.append(Mount(mount.target / ".git", mount.source / ".git", writable=True))
    return unguarded


def with_borrowed_objects(sandbox: Sandbox, layout: Layout, records: Path) -> Sandbox:
    """Shows the objects that the repository borrows from others, as after `clone --shared` or `--reference`."""
    stores = [layout.objects, *layout.common.glob("modules/*/objects")]
    detours: list[Path] = []
    for store in stores:  # The list grows meanwhile, as a lender may borrow in its turn.
        for as_listed in _alternates_of(store, records):
            lender = Path(os.path.normpath(as_listed))
            if lender not in stores and _is_object_store(lender, records):
                stores.append(lender)
                detours += [Path(os.path.normpath(each.parent)) for each in as_listed.parents if each.name == ".."]
    # git follows a path such as `here/../lender` step by step, so `here` must exist, if only empty.
    empty = [tmpfs(folder) for folder in detours if folder != folder.parent and not sandbox.shows(folder)]
    borrowed = [store for store in stores if not store.is_relative_to(layout.common)]
    return sandbox.plus([*empty, *bind_mounts(*borrowed)])


def _alternates_of(store: Path, records: Path) -> list[Path]:
    listing = store / "info" / "alternates"
    if not listing.is_file() or _may_be_planted(listing.resolve(), records):
        return []
    return [store / line for line in os.fsdecode(listing.read_bytes()).splitlines() if line]


def _is_object_store(folder: Path, records: Path) -> bool:
    # A link on the way to it could have been pointed at any other.
    is_reached_safely = folder.resolve() == folder or not _may_be_planted(folder, records)
    return is_reached_safely and os.path.isdir(folder / "pack") and os.path.isdir(folder / "info")


def for_reading(tree: Path, layout: Layout) -> list[Mount]:
    mounts = bind_mounts(tree / ".git", layout.common)
    for git_folder in (layout.common, *layout.own.glob("modules/*")):
        lfs = git_folder / "lfs"
        if lfs.resolve() == lfs and lfs.is_dir():
            mounts.append(tmpfs(lfs))  # LFS stores each file that it compares.
    return mounts


def for_committing(tree: Path, layout: Layout) -> list[Mount]:
    """Lets a sandbox commit in a linked worktree.

    A main checkout cannot have this: its index lies beside `commondir`, which says whose config git reads.
    """
    common = layout.common
    own = layout.own
    # Only what exists can be mounted.
    if not os.path.lexists(own / "config.worktree"):
        (own / "config.worktree").touch()
    for folder in (own / "modules", own / RUNNERS_FOLDER, common / "lfs", common / "objects" / "info"):
        if not os.path.lexists(folder):
            folder.mkdir()
    mounts = [
        *for_reading(tree, layout),
        *bind_mounts(own, common / "objects", common / "lfs", writable=True),
        *bind_mounts(common / "objects" / "pack", common / "objects" / "info"),
        *bind_mounts(own / "commondir", own / "gitdir", own / "config.worktree", own / "modules", own / RUNNERS_FOLDER),
    ]
    if (common / "logs").is_dir():
        mounts.append(tmpfs(common / "logs"))
    return mounts


def for_updating(layout: Layout) -> list[Mount]:
    """Lets sandrun's own git fast-forward a checkout. These mounts are never given to a node."""
    names = ("config", "config.worktree", "hooks", "info", "modules", "worktrees", "commondir", "gitdir")
    read_only = []
    for folder in (layout.common, layout.own):
        read_only += [folder / name for name in (*names, RUNNERS_FOLDER)]
    objects = layout.objects
    (objects / "info").mkdir(exist_ok=True)  # It says whose objects are borrowed, which later sandboxes are shown.
    return [*bind_mounts(layout.common, layout.own, objects, writable=True), *bind_mounts(*read_only, objects / "info")]


def for_hooks(folder: Path) -> list[Mount]:
    """Shows hooks that lie outside the tree. git skips one that it cannot find, so a link's other end is shown too."""
    if not folder.is_dir():
        return []
    paths = []
    if not home().is_relative_to(folder):
        paths.append(folder)
    for hook in folder.iterdir():
        if hook.is_symlink() and os.access(hook, os.X_OK) and hook.resolve().is_file():
            paths.append(hook.resolve())
    return bind_mounts(*paths)


def protected(paths: Iterable[Path], folder: Path) -> Iterator[Mount]:
    """Makes those of `paths` that lie in the writable `folder` read-only."""
    inside = {path for path in map(Path.resolve, paths) if folder in path.parents and path.exists()}
    for path in sorted(inside):
        if not path.is_relative_to(folder / ".git") and inside.isdisjoint(path.parents):
            # A mount point cannot be renamed, so the folders above it cannot be swapped for others.
            between = [each for each in path.parents if folder in each.parents]
            yield from bind_mounts(*between, writable=True)
            yield from bind_mounts(path)

"""What a sandbox is shown of a git repository: enough to work, and nothing that git would later run outside."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from sandrun.git.calls import Git
from sandrun.git.layout import Layout, follow_pointer, layout_of, repository_of
from sandrun.git.sandbox_writes import written_folders
from sandrun.light_dataclasses import light_dataclass
from sandrun.process.spawn import inherited
from sandrun.sandbox.installations import is_within
from sandrun.sandbox.spec import Mount, Sandbox, bind_mounts, home, tmpfs

# What shapes a commit. The rest of the user's global config stays hidden, as it may hold credentials.
_PASSED_ON = (
    r"(user|author|committer)\.(name|email)|core\.(autocrlf|eol|excludesfile|attributesfile|hookspath)"
    r"|filter\..*|init\.defaultbranch|safe\.directory"
)
_IDENTITY = r"GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL)|EMAIL|GIT_CONFIG_NOSYSTEM"
RUNNERS_FOLDER = "sandrun"
"""Among git's data. The runner acts on what it holds, so it is never writable inside."""


@light_dataclass
class GitSettings:
    """What the sandbox needs to know of one tree's git config."""

    env: dict[str, str]
    files: list[Path]
    """The user's global lists of ignored files and attributes."""
    controls: list[Path]
    """Config files and hooks, wherever they lie."""


async def read_settings(git: Git, tree: Path) -> GitSettings:
    fields = (await git.run(tree, "config", "--list", "-z", "--show-scope", "--show-origin")).fields
    effective: dict[str, tuple[str, str]] = {}
    env = {name: value for name, value in inherited().items() if re.fullmatch(_IDENTITY, name)}
    files, controls = [], []
    for scope, origin, entry in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
        key, _, value = entry.partition("\n")
        if origin != "command line:":  # Ours, which switch the hooks off.
            effective[key] = scope, value
        if origin.startswith("file:"):
            controls.append(tree / origin.removeprefix("file:"))
    passed = {
        key: value for key, (scope, value) in effective.items() if scope == "global" and re.fullmatch(_PASSED_ON, key)
    }
    defaults = Path(inherited().get("XDG_CONFIG_HOME") or Path.home() / ".config", "git")
    for key, name in (("core.excludesfile", "ignore"), ("core.attributesfile", "attributes")):
        file = Path(os.path.expanduser(passed.get(key) or defaults / name))
        if file.is_absolute() and file.is_file() and effective.get(key, ("global",))[0] == "global":
            files.append(file)
            passed[key] = str(file)
    # The key stays outside, where sandrun signs the commits afterwards.
    passed |= {"gc.auto": "0", "maintenance.auto": "false", "commit.gpgsign": "false"}
    env["GIT_CONFIG_COUNT"] = str(len(passed))
    for number, (key, value) in enumerate(passed.items()):
        env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    _, hooks_path = effective.get("core.hookspath", ("", ".git/hooks"))
    hooks = tree / os.path.expanduser(hooks_path)
    controls += [hooks, *hooks.glob("*"), *await _submodule_controls(git, tree)]
    if hooks.name == "_":  # husky's stubs, which run the scripts in the folder above.
        controls.append(hooks.parent)
    return GitSettings(env, files, controls)


async def _submodule_controls(git: Git, tree: Path) -> list[Path]:
    """git reads the config behind each submodule's `.git`, so none may be replaced or made."""
    if not (tree / ".gitmodules").is_file():
        return []
    listing = await git.config(tree, "-z", "--file=.gitmodules", "--get-regexp", r"\.path$")
    folders = [tree / entry.partition("\n")[2] for entry in listing.fields]
    return [folder / ".git" if (folder / ".git").exists() else folder for folder in folders]


def trusted_layout(tree: Path, records: Path) -> Layout | None:
    """None unless the repository really owns this tree: an earlier sandbox may have written a `.git` of its own."""
    try:
        layout = layout_of(tree)
        if layout.own == tree / ".git":
            return Layout(layout.own, layout.own)
        if layout.own.parent == layout.common / "worktrees":
            return layout if follow_pointer(layout.own / "gitdir").resolve() == tree / ".git" else None
        if _is_separate_git_dir(layout) and not _may_be_planted(tree / ".git", records):
            return layout
    except OSError:
        return None
    outer = repository_of(tree.parent)
    superproject = trusted_layout(Path(outer), records) if outer else None
    is_submodule = superproject and layout.own == layout.common and layout.own.is_relative_to(superproject.common)
    return layout if is_submodule else None


def _is_separate_git_dir(layout: Layout) -> bool:
    """As `--separate-git-dir` makes it. It does not name its tree, but it is not bare and does not name another."""
    if layout.own != layout.common or ".git" in layout.own.parts:
        return False
    config = (layout.own / "config").read_bytes()
    return bool(re.search(rb"(?m)^\s*bare = false", config)) and not re.search(rb"(?m)^\s*worktree =", config)


def _may_be_planted(path: Path, records: Path) -> bool:
    """For a path among git's data. A writable folder's own `.git` is safe, unless that is listed as written too."""
    return any(is_within(path, [each]) and not is_within(path, [each / ".git"]) for each in written_folders(records))


def unguarded_git_data(writable: Iterable[Mount], mounts: Iterable[Mount]) -> list[Mount]:
    """The places at which a sandbox with `mounts` could make or change a `.git`, at the top of a writable folder."""
    guarded = {mount.target for mount in mounts if not mount.writable}
    folders = [
        (each.target, each.source) for each in writable if each.writable and each.source and each.source.is_dir()
    ]
    return [
        Mount(target / ".git", source / ".git", True) for target, source in folders if target / ".git" not in guarded
    ]


def with_borrowed_objects(sandbox: Sandbox, layout: Layout, records: Path) -> Sandbox:
    """Those of other repositories, as after `clone --shared` or `--reference`. A lender may borrow in its turn."""
    stores = [layout.common / "objects", *layout.common.glob("modules/*/objects")]
    passed: list[Path] = []
    for store in stores:
        listing = store / "info" / "alternates"
        if not listing.is_file() or _may_be_planted(listing.resolve(), records):
            continue
        for spelled in (store / line for line in os.fsdecode(listing.read_bytes()).splitlines() if line):
            lender = Path(os.path.normpath(spelled))
            if lender not in stores and _is_object_store(lender, records):
                stores.append(lender)
                passed += [Path(os.path.normpath(each.parent)) for each in spelled.parents if each.name == ".."]
    # git follows a path such as `here/../lender` step by step, so `here` must exist, if only empty.
    empty = [tmpfs(folder) for folder in passed if folder != folder.parent and not sandbox.shows(folder)]
    return sandbox.plus([*empty, *bind_mounts(*(each for each in stores if not each.is_relative_to(layout.common)))])


def _is_object_store(folder: Path, records: Path) -> bool:
    """A link on the way to it could have been pointed at any other."""
    is_reached_safely = folder.resolve() == folder or not _may_be_planted(folder, records)
    return is_reached_safely and os.path.isdir(folder / "pack") and os.path.isdir(folder / "info")


def for_reading(tree: Path, layout: Layout) -> list[Mount]:
    # LFS stores each file that it compares.
    stores = [folder / "lfs" for folder in (layout.common, *layout.own.glob("modules/*"))]
    return [*bind_mounts(tree / ".git", layout.common), *(tmpfs(store) for store in _real(stores) if store.is_dir())]


def for_committing(tree: Path, layout: Layout) -> list[Mount]:
    """For a linked worktree. A main checkout's index lies beside `commondir`, which says whose config git reads."""
    common, own = layout.common, layout.own
    if not os.path.lexists(own / "config.worktree"):
        (own / "config.worktree").touch()
    for folder in (own / "modules", own / RUNNERS_FOLDER, common / "lfs", common / "objects" / "info"):
        if not os.path.lexists(folder):
            folder.mkdir()
    return [
        *for_reading(tree, layout),
        *bind_mounts(own, common / "objects", common / "lfs", writable=True),
        *bind_mounts(common / "objects" / "pack", common / "objects" / "info"),
        *bind_mounts(own / "commondir", own / "gitdir", own / "config.worktree", own / "modules", own / RUNNERS_FOLDER),
        *([tmpfs(common / "logs")] if (common / "logs").is_dir() else []),
    ]


def for_hooks(folder: Path) -> list[Mount]:
    """Hooks outside the tree. git passes over one that it cannot find, so a link's other end is shown too."""
    if not folder.is_dir():
        return []
    hooks = [hook.resolve() for hook in folder.iterdir() if hook.is_symlink() and os.access(hook, os.X_OK)]
    return bind_mounts(*([] if home().is_relative_to(folder) else [folder]), *filter(Path.is_file, hooks))


def for_updating(layout: Layout) -> list[Mount]:
    """For sandrun's own fast-forward of a checkout. It is never given to a node."""
    names = ("config", "config.worktree", "hooks", "info", "modules", "worktrees", "commondir", "gitdir")
    controls = [folder / name for folder in (layout.common, layout.own) for name in (*names, RUNNERS_FOLDER)]
    objects = layout.common / "objects"
    (objects / "info").mkdir(exist_ok=True)  # It says whose objects are borrowed, which later sandboxes are shown.
    return [*bind_mounts(layout.common, layout.own, objects, writable=True), *bind_mounts(*controls, objects / "info")]


def protected(paths: Iterable[Path], folder: Path) -> Iterator[Mount]:
    """Makes those of `paths` that lie in the writable `folder` read-only."""
    inside = {path for path in map(Path.resolve, paths) if folder in path.parents and path.exists()}
    for path in sorted(inside):
        if not path.is_relative_to(folder / ".git") and inside.isdisjoint(path.parents):
            # A mount point cannot be renamed, so the folders above it cannot be swapped for others.
            yield from bind_mounts(*(each for each in path.parents if folder in each.parents), writable=True)
            yield from bind_mounts(path)


def _real(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if path.resolve() == path]

"""Tells which files make up an installed program, and which merely lie beside it, as credentials do."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sandrun.sandbox.spec import Mount, home

_PREFIX_MARKS = ("pyvenv.cfg", "conda-meta", "lib/node_modules", "lib/rustlib", "lib/ruby", "lib/python3*/os.py")
# The rest of a prefix stays hidden: etc, src and envs, and also pip.conf and .condarc.
_PREFIX_PARTS = {"bin", "condabin", "lib", "lib64", "libexec", "include", "share", "ssl", "pyvenv.cfg", "conda-meta"}
_MANAGER_PARTS = ("bin", "shims", "libexec", "plugins", "pyenv.d", "rbenv.d", "nodenv.d", "version")
_MOST_LINKS = 40
_MOST_HIDDEN = 16
"""A folder of programs is shown whole only if no more than this many other files in it must be hidden."""


def is_within(path: Path, folders: Iterable[Path]) -> bool:
    text = f"{path}/"  # Comparing text is many times faster than `is_relative_to`.
    return any(text.startswith(f"{str(folder).rstrip('/')}/") for folder in folders)


def is_program(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def is_too_broad(folder: Path) -> bool:
    """Tells whether a folder holds much else of the user's, as the home folder does, and so must not be shown."""
    real = Path(os.path.realpath(folder))
    return home().is_relative_to(real) or real == home() / ".local"


def hidden(file: Path) -> Mount:
    """Returns a mount that covers the file with /dev/null, so that its folder can be shown without its content."""
    return Mount(file, Path(os.devnull))


def interpreter_of(script: Path, search_path: str) -> Path | None:
    """Finds the program that a script's `#!` line names, also by way of `env`."""
    try:
        with script.open("rb") as file:
            first_line = file.readline(256)
    except OSError:
        return None
    if not first_line.startswith(b"#!") or b"\0" in first_line:
        return None
    words = os.fsdecode(first_line[2:]).split()
    names = [word for word in words if os.path.basename(word) != "env" and not word.startswith("-")]
    if not names:
        return None
    if os.path.isabs(names[0]):
        return Path(names[0])
    found = shutil.which(names[0], path=search_path)
    if found and os.path.isabs(found):
        return Path(found)
    return None


def link_chain(path: Path) -> list[Path]:
    """Returns `path`, and each name that its links lead through."""
    chain = [path]
    while os.path.islink(chain[-1]) and len(chain) < _MOST_LINKS:
        link = chain[-1]
        destination = os.path.join(os.path.realpath(link.parent), os.readlink(link))
        chain.append(Path(os.path.normpath(destination)))
    return chain


def installation_of(file: Path) -> Path | None:
    """Returns the npm tree that holds a program, or the prefix, such as a venv, whose `bin` does."""
    npm_trees = [folder for folder in file.parents if folder.name == "node_modules"]
    if npm_trees:
        return npm_trees[-1]
    prefix = file.parent.parent
    if file.parent.name not in ("bin", "condabin") or is_too_broad(prefix):
        return None
    for mark in _PREFIX_MARKS:
        if any(prefix.glob(mark)):
            return prefix
    return None


class ProgramMounts:
    """Collects read-only mounts for programs. It reads nothing in an `untrusted` folder, and follows no link there."""

    def __init__(self, untrusted: Iterable[Path], system: Iterable[Path], search_path: str) -> None:
        self.untrusted = tuple(untrusted)
        self._system = tuple(system)
        self._search_path = search_path
        self._sources: dict[Path, Path] = {}
        """For each path to show, the real path of what is shown there."""
        self._hidden: list[Path] = []
        self._added: set[Path] = set()
        self._change_times: dict[Path, int | None] = {}
        """When each path that was read had last changed, for `is_current`."""

    @property
    def mounts(self) -> list[Mount]:
        # One below another adds nothing, and could not be made where its place is a link.
        outermost = [target for target in self._sources if self._sources.keys().isdisjoint(target.parents)]
        shown = [Mount(target, self._sources[target]) for target in outermost]
        return [*shown, *map(hidden, self._hidden)]

    @property
    def is_current(self) -> bool:
        """Tells whether no watched path has changed since it was read, so that these mounts can be used again."""
        return all(_change_time(path) == time for path, time in self._change_times.items())

    def resolve(self, path: Path) -> Path | None:
        """Follows the links in `path`. Returns None if it is missing, or if a sandbox had a say in where it leads."""
        place = Path("/")
        names_left = list(reversed(path.parts))
        links = 0
        while names_left:
            name = names_left.pop()
            place = place.parent if name == ".." else place / name
            if links > _MOST_LINKS or is_within(place, self.untrusted):
                return None
            if os.path.islink(place):
                names_left += reversed(Path(os.readlink(place)).parts)
                place = place.parent
                links += 1
        if not os.path.exists(place):
            return None
        return place

    def is_system(self, path: Path) -> bool:
        """Tells whether `path` lies in the system's folders, which every sandbox sees without a further mount."""
        return is_within(path, self._system) and not is_within(path, [home()])

    def watch(self, path: Path) -> None:
        """Notes when `path` last changed, so that a later change makes `is_current` false."""
        self._change_times.setdefault(path, _change_time(path))

    def add(self, path: Path) -> None:
        """Shows one file or folder, under its own name and under its real one."""
        self.watch(path)
        real = self.resolve(path)
        if real is None or is_too_broad(real):
            return
        for target in (path, real):
            if not self.is_system(target):
                self._sources[target] = real

    def add_program(self, path: Path) -> None:
        """Shows a program, what it links to, and its interpreter."""
        if path in self._added:
            return
        real = self.resolve(path)
        if real is None or not is_program(real):
            return
        self._added.add(path)
        for file in dict.fromkeys([*link_chain(path), real]):
            if self.is_system(file):
                continue
            root = installation_of(file)
            if root:
                self.add_installation(root)
            else:
                self.add(file)
        if not self.is_system(real):
            interpreter = interpreter_of(real, self._search_path)
            if interpreter:
                self.add_program(interpreter)

    def add_installation(self, root: Path) -> None:
        """Shows an npm tree whole, or those parts of a prefix that its programs need."""
        if root in self._added or not self.resolve(root):
            return
        self._added.add(root)
        entries = self._entries(root)
        parts = [each for each in entries if each.name in _PREFIX_PARTS]
        if root.name == "node_modules" or parts == entries:
            self.add(root)
        else:
            for part in parts:
                self.add(part)
        if (root / "pyvenv.cfg").exists():
            self.add_program(root / "bin" / "python")

    def add_versions(self, folder: Path) -> None:
        """Shows a folder of installations, as pyenv, uv and rustup keep."""
        roots = [root for root in self._entries(folder) if (root / "bin").is_dir()]
        for root in roots:
            self.add_installation(root)
        if roots and roots == self._entries(folder) and all(root in self._sources for root in roots):
            self.add(folder)  # One mount costs less than many.

    def add_version_manager(self, root: Path) -> None:
        """Shows pyenv, or a manager that is laid out like it."""
        for name in _MANAGER_PARTS:
            self.add(root / name)
        self.add_versions(root / "versions")

    def add_folder_of_programs(self, folder: Path) -> None:
        """Shows the programs in a folder such as ~/bin, and none of its other files."""
        entries = self._entries(folder)
        programs = [each for each in entries if is_program(each) and not each.name.startswith(".")]
        others = [each for each in set(entries) - set(programs) if not each.is_symlink()]
        # The folder itself keeps its links as links, by which Python and Node.js find their libraries.
        if programs and len(others) <= _MOST_HIDDEN and all(map(os.path.isfile, others)):
            self.add(folder)
            for place in {folder, Path(os.path.realpath(folder))} & self._sources.keys():
                self._hidden += [place / each.name for each in others]
        for program in programs:
            self.add_program(program)

    def _entries(self, folder: Path) -> list[Path]:
        self.watch(folder)
        with suppress(OSError):
            if self.resolve(folder):
                return sorted(folder.iterdir())
        return []


def _change_time(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None

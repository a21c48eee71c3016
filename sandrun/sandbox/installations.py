"""Which files make up an installed program, and which merely lie beside it, as credentials do."""

import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from sandrun.sandbox.spec import Mount, home

_PREFIX_MARKS = ("pyvenv.cfg", "conda-meta", "lib/node_modules", "lib/rustlib", "lib/ruby", "lib/python3*/os.py")
# Not etc, src or envs, nor pip.conf or .condarc.
_PREFIX_PARTS = {"bin", "condabin", "lib", "lib64", "libexec", "include", "share", "ssl", "pyvenv.cfg", "conda-meta"}
_MANAGER_PARTS = ("bin", "shims", "libexec", "plugins", "pyenv.d", "rbenv.d", "nodenv.d", "version")
_MOST_LINKS = 40
_MOST_HIDDEN = 16


def is_within(path: Path, folders: Iterable[Path]) -> bool:
    text = f"{path}/"  # Many times faster than `is_relative_to`.
    return any(text.startswith(f"{str(folder).rstrip('/')}/") for folder in folders)


def is_program(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def hidden(file: Path) -> Mount:
    return Mount(file, Path(os.devnull))


def interpreter_of(script: Path, search_path: str) -> Path | None:
    try:
        with script.open("rb") as file:
            first_line = file.readline(256)
    except OSError:
        return None
    words = os.fsdecode(first_line[2:]).split() if first_line.startswith(b"#!") and b"\0" not in first_line else []
    name = next((word for word in words if os.path.basename(word) != "env" and not word.startswith("-")), None)
    found = name and (name if os.path.isabs(name) else shutil.which(name, path=search_path))
    return Path(found) if found and os.path.isabs(found) else None


def link_chain(path: Path) -> list[Path]:
    """`path`, and each name that it leads through."""
    chain = [path]
    while os.path.islink(chain[-1]) and len(chain) < _MOST_LINKS:
        text = os.readlink(chain[-1])
        chain.append(Path(os.path.normpath(os.path.join(os.path.realpath(chain[-1].parent), text))))
    return chain


def installation_of(file: Path) -> Path | None:
    """The npm tree that holds a program, or the prefix, such as a venv, whose `bin` does."""
    if packages := [folder for folder in file.parents if folder.name == "node_modules"]:
        return packages[-1]
    prefix = file.parent.parent
    if file.parent.name not in ("bin", "condabin") or is_shared(prefix):
        return None
    return prefix if any(any(prefix.glob(mark)) for mark in _PREFIX_MARKS) else None


def is_shared(folder: Path) -> bool:
    """Whether it holds much else of the user's."""
    real = Path(os.path.realpath(folder))
    return home().is_relative_to(real) or real == home() / ".local"


class Survey:
    """Collects read-only mounts for programs. It reads nothing in an `untrusted` folder, and follows no link there."""

    def __init__(self, untrusted: Iterable[Path], system: Iterable[Path], search_path: str) -> None:
        self._untrusted, self._system, self._search_path = tuple(untrusted), tuple(system), search_path
        self._sources: dict[Path, Path] = {}
        self._hidden: list[Path] = []
        self._seen: set[Path] = set()
        self._listed: dict[Path, int | None] = {}

    @property
    def mounts(self) -> list[Mount]:
        # One below another adds nothing, and could not be made where its place is a link.
        outermost = [target for target in self._sources if self._sources.keys().isdisjoint(target.parents)]
        return [*(Mount(target, self._sources[target]) for target in outermost), *map(hidden, self._hidden)]

    @property
    def is_current(self) -> bool:
        return all(_changed_at(folder) == time for folder, time in self._listed.items())

    def real(self, path: Path) -> Path | None:
        """Where it leads, unless it is missing or a sandbox had a say in that."""
        place, rest, links = Path("/"), list(reversed(path.parts)), 0
        while rest:
            place = place.parent if (name := rest.pop()) == ".." else place / name
            if links > _MOST_LINKS or is_within(place, self._untrusted):
                return None
            if os.path.islink(place):
                rest += reversed(Path(os.readlink(place)).parts)
                place, links = place.parent, links + 1
        return place if os.path.exists(place) else None

    def show(self, path: Path) -> None:
        self._listed.setdefault(path, _changed_at(path))
        real = self.real(path)
        if real and not is_shared(real):
            self._sources |= {target: real for target in (path, real) if not self.is_system(target)}

    def is_system(self, path: Path) -> bool:
        return is_within(path, self._system) and not is_within(path, [home()])

    def entries(self, folder: Path) -> list[Path]:
        self._listed.setdefault(folder, _changed_at(folder))
        with suppress(OSError):
            return sorted(folder.iterdir()) if self.real(folder) else []
        return []

    def program(self, path: Path) -> None:
        """With what it links to, and its interpreter."""
        if path in self._seen or not (real := self.real(path)) or not is_program(real):
            return
        self._seen.add(path)
        for file in dict.fromkeys([*link_chain(path), real]):
            if not self.is_system(file):
                root = installation_of(file)
                self.installation(root) if root else self.show(file)
        if not self.is_system(real) and (interpreter := interpreter_of(real, self._search_path)):
            self.program(interpreter)

    def installation(self, root: Path) -> None:
        if root in self._seen or not self.real(root):
            return
        self._seen.add(root)
        entries = self.entries(root)
        parts = entries if root.name == "node_modules" else [each for each in entries if each.name in _PREFIX_PARTS]
        for path in [root] if parts == entries else parts:
            self.show(path)
        if (root / "pyvenv.cfg").exists():
            self.program(root / "bin" / "python")

    def versions(self, folder: Path) -> None:
        """A folder of installations, as pyenv, uv and rustup keep."""
        roots = [root for root in self.entries(folder) if (root / "bin").is_dir()]
        for root in roots:
            self.installation(root)
        if roots and roots == self.entries(folder) and all(root in self._sources for root in roots):
            self.show(folder)  # One mount costs less than many.

    def version_manager(self, root: Path) -> None:
        """pyenv, and those that are laid out like it."""
        for name in _MANAGER_PARTS:
            self.show(root / name)
        self.versions(root / "versions")

    def folder_of_programs(self, folder: Path) -> None:
        entries = self.entries(folder)
        programs = [each for each in entries if is_program(each) and not each.name.startswith(".")]
        others = [each for each in set(entries) - set(programs) if not each.is_symlink()]
        # The folder itself keeps its links as links, by which Python and Node.js find their libraries.
        if programs and len(others) <= _MOST_HIDDEN and all(map(os.path.isfile, others)):
            self.show(folder)
            places = {folder, Path(os.path.realpath(folder))} & self._sources.keys()
            self._hidden += [place / each.name for place in places for each in others]
        for program in programs:
            self.program(program)


def folder_named(env: Mapping[str, str], name: str, default: Path) -> Path:
    return Path(env[name]) if os.path.isabs(env.get(name, "")) else default


def _changed_at(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None

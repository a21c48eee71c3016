"""Makes Python in a worktree import the worktree, where an editable install would give it the checkout.

A copied venv is rewritten. An active one gets a stand-in beside the worktree, which borrows its packages, so that
`pip install` there leaves the user's alone. Any other interpreter is redirected as it starts, by `python_startup.py`.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from sandrun.events import Worktree
from sandrun.git.python_startup import REFUSAL

_POINTERS = ("*.pth", "*.egg-link", "__editable__*.py", "_editable_impl_*.py", "*.dist-info/direct_url.json")
_LONGEST_SHEBANG = 127


def support_folder(tree: str | Path) -> Path:
    return Path(f"{tree}.python")


def rewrite_copied_venv(copy: Path, source: Path, target: Path, worktree: Worktree) -> None:
    """`copy` was made from `source`, and is about to be renamed to `target`."""
    # The worktree stays where it is, should it lie within the checkout.
    moves = {worktree.repository: worktree.folder, worktree.folder: worktree.folder, str(source): str(target)}
    for file in [*_pointers(copy), *_files(copy, "bin/*")]:
        if not file.is_symlink() and _is_text(file):
            _write_moved(file, file, moves)


def python_variables(worktree: Worktree, env: Mapping[str, str]) -> dict[str, str]:
    """Prepares the worktree's support folder, and returns the variables that put it to use."""
    support = support_folder(worktree.folder)
    (startup := support / "startup").mkdir(parents=True, exist_ok=True)
    call = f"\nstart({worktree.repository!a}, {worktree.folder!a})\n"
    (startup / "sitecustomize.py").write_text(Path(__file__).with_name("python_startup.py").read_text() + call)
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, [str(startup), env.get("PYTHONPATH")]))}
    search_path = env.get("PATH", os.defpath).split(os.pathsep)
    first = shutil.which("python3", path=env.get("PATH")) or shutil.which("python", path=env.get("PATH"))
    active = [env.get("VIRTUAL_ENV"), first and os.path.dirname(os.path.dirname(first))]
    for number, venv in enumerate(dict.fromkeys(Path(each) for each in active if each and os.path.isabs(each))):
        if (venv / "pyvenv.cfg").is_file() and (other := _in_place_of(venv, worktree, support / f"venv-{number}")):
            search_path = [str(other / "bin") if Path(each) == venv / "bin" else each for each in search_path]
            variables["PATH"] = os.pathsep.join(search_path)
            if Path(env.get("VIRTUAL_ENV", "")) == venv:
                variables["VIRTUAL_ENV"] = str(other)
    return variables


def _in_place_of(venv: Path, worktree: Worktree, stand_in: Path) -> Path | None:
    if venv.is_relative_to(worktree.repository):
        path = venv.relative_to(worktree.repository)
        copy = Path(worktree.folder, path)
        if any(path.is_relative_to(each) for each in worktree.copies) and copy.is_dir() and not copy.is_symlink():
            return copy
        if worktree.is_sandboxed and not venv.resolve().is_relative_to(worktree.repository):
            return None
    if not any(_files(venv, "pyvenv.cfg")):
        return None
    mention = _any_of([worktree.repository])
    if not any(mention.search(file.read_bytes()) for file in _pointers(venv) if file.is_file()):
        return None
    if not stand_in.exists():
        shutil.rmtree(draft := stand_in.with_suffix(".draft"), ignore_errors=True)
        _make_stand_in(venv, draft, stand_in, worktree)
        draft.rename(stand_in)
    return stand_in


def _make_stand_in(venv: Path, draft: Path, final: Path, worktree: Worktree) -> None:
    (draft / "bin").mkdir(parents=True)
    shutil.copy(venv / "pyvenv.cfg", draft)
    for program in venv.glob("bin/*"):
        if _is_own(program, venv) and not program.is_symlink() and _is_text(program):
            _write_moved(program, draft / "bin" / program.name, {str(venv): str(final)})
        else:
            (draft / "bin" / program.name).symlink_to(program.resolve())
    moves = {worktree.repository: worktree.folder, str(venv): str(venv)}
    for packages in venv.glob("lib/*/site-packages"):
        (own := draft / packages.relative_to(venv)).mkdir(parents=True)
        # Python reads these in the order of their names, and none in a folder that one of them adds.
        (own / "0-borrowed.pth").write_bytes(os.fsencode(f"{packages}\n"))
        for file in _pointers(venv):
            if file.parent == packages and file.is_file():
                _write_moved(file, own / file.name, moves)


def _pointers(venv: Path) -> Iterator[Path]:
    """The files in which an editable install keeps the path of its source."""
    return (file for pattern in _POINTERS for file in _files(venv, f"lib/*/site-packages/{pattern}"))


def _files(venv: Path, pattern: str) -> Iterator[Path]:
    return (file for file in venv.glob(pattern) if _is_own(file, venv))


def _is_own(file: Path, venv: Path) -> bool:
    """A link that leads out may be a sandbox's, so what lies behind it is neither copied nor rewritten."""
    return Path(os.path.realpath(file)).is_relative_to(os.path.realpath(venv))


def _is_text(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        return b"\0" not in opened.read(1024)


def _any_of(folders: list[str]) -> re.Pattern[bytes]:
    names = b"|".join(re.escape(os.fsencode(each)) for each in sorted(folders, key=len, reverse=True))
    return re.compile(rb"(?<![\w.-])(?:%b)(?=[/'\"\r\n)]|$)" % names)


def _write_moved(source: Path, target: Path, moves: Mapping[str, str]) -> None:
    old = source.read_bytes()
    new = _any_of(list(moves)).sub(lambda found: os.fsencode(moves[os.fsdecode(found[0])]), old)
    if new != old and source.suffix == ".pth" and b"/__editable__" in old:
        # setuptools' strict mode: a folder of links, each to a file of the checkout.
        message = f"{REFUSAL.format(source.name)}\n"
        new = f"import os, sys; sys.stderr.write({message!a}); os._exit(1)\n".encode()
    elif new != old:
        new = _runnable(os.fsdecode(new), os.fsdecode(old))
    if new != old or source != target:
        mode = source.stat().st_mode
        target.unlink(missing_ok=True)
        target.write_bytes(new)
        target.chmod(mode)


def _runnable(script: str, original: str) -> bytes:
    """The new path may be long or have spaces, as under macOS's `Application Support`."""
    first, _, rest = script.partition("\n")
    if re.fullmatch(r"#!/\S+", original.partition("\n")[0]) and (" " in first or len(first) > _LONGEST_SHEBANG):
        script = f"#!/bin/sh\n'''exec' {shlex.quote(first[2:])} \"$0\" \"$@\"\n' '''\n{rest}"
    script = re.sub(r"(?m)(?<=VIRTUAL_ENV=)/.*$", lambda found: shlex.quote(found[0]), script)
    return os.fsencode(re.sub(r"(?m)(?<=^'''exec' )/.*(?= \"\$0\")", lambda found: shlex.quote(found[0]), script))

"""Makes Python in a worktree import the worktree, where an editable install would give it the checkout.

A copied venv is rewritten. An active one gets an overlay beside the worktree: a venv that borrows its packages, so that
`pip install` there leaves the user's alone. Any other interpreter is redirected as it starts, by `python_startup.py`.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from sandrun.event_values import Worktree
from sandrun.git.python_startup import REFUSAL

# An editable install keeps the path of its source in such files.
_POINTERS = ("*.pth", "*.egg-link", "__editable__*.py", "_editable_impl_*.py", "*.dist-info/direct_url.json")
_LONGEST_SHEBANG = 127


def support_folder(tree: str | Path) -> Path:
    """Returns the folder beside a worktree that holds its overlays, its `sitecustomize.py` and its checks' marks."""
    return Path(f"{tree}.python")


def rewrite_copied_venv(copy: Path, source: Path, target: Path, worktree: Worktree) -> None:
    """Corrects the paths in `copy`, which was made from the venv `source` and is about to be renamed to `target`."""
    # The worktree stays where it is, should it lie within the checkout.
    moves = {worktree.repository: worktree.folder, worktree.folder: worktree.folder, str(source): str(target)}
    for file in [*_pointers(copy), *_files(copy, "bin/*")]:
        if not file.is_symlink() and _is_text(file):
            _write_moved(file, file, moves)


def python_variables(worktree: Worktree, env: Mapping[str, str]) -> dict[str, str]:
    """Prepares the worktree's support folder, and returns the variables that put it to use."""
    support = support_folder(worktree.folder)
    startup = _write_sitecustomize(worktree, support / "startup")
    variables = {"PYTHONPATH": str(startup)}
    if env.get("PYTHONPATH"):
        variables["PYTHONPATH"] += os.pathsep + env["PYTHONPATH"]
    search_path = env.get("PATH", os.defpath).split(os.pathsep)
    for number, venv in enumerate(_active_prefixes(env)):
        if not (venv / "pyvenv.cfg").is_file():
            continue
        replacement = _replacement_for(venv, worktree, overlay=support / f"venv-{number}")
        if replacement is None:
            continue
        for position, folder in enumerate(search_path):
            if Path(folder) == venv / "bin":
                search_path[position] = str(replacement / "bin")
        variables["PATH"] = os.pathsep.join(search_path)
        if Path(env.get("VIRTUAL_ENV", "")) == venv:
            variables["VIRTUAL_ENV"] = str(replacement)
    return variables


def _write_sitecustomize(worktree: Worktree, folder: Path) -> Path:
    """Writes `python_startup.py` into `folder` as this worktree's `sitecustomize.py`. Returns `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    script = Path(__file__).with_name("python_startup.py").read_text()
    call = f"\nstart({worktree.repository!a}, {worktree.folder!a})\n"
    (folder / "sitecustomize.py").write_text(script + call)
    return folder


def _active_prefixes(env: Mapping[str, str]) -> list[Path]:
    """Returns the folders that may be an active venv: VIRTUAL_ENV, and the prefix of the first Python on the PATH."""
    prefixes = [env.get("VIRTUAL_ENV", "")]
    python = shutil.which("python3", path=env.get("PATH")) or shutil.which("python", path=env.get("PATH"))
    if python:
        prefixes.append(os.path.dirname(os.path.dirname(python)))
    absolute = [Path(prefix) for prefix in prefixes if os.path.isabs(prefix)]
    return list(dict.fromkeys(absolute))


def _replacement_for(venv: Path, worktree: Worktree, overlay: Path) -> Path | None:
    """Returns the venv that the worktree uses in place of `venv`: its copy, or an overlay. None means no change."""
    if venv.is_relative_to(worktree.repository):
        path = venv.relative_to(worktree.repository)
        copy = Path(worktree.folder, path)
        is_copied = any(path.is_relative_to(each) for each in worktree.copies)
        if is_copied and copy.is_dir() and not copy.is_symlink():
            return copy
        if worktree.is_sandboxed and not venv.resolve().is_relative_to(worktree.repository):
            return None
    if not any(_files(venv, "pyvenv.cfg")):
        return None
    checkout = _pattern_for([worktree.repository])
    if not any(checkout.search(file.read_bytes()) for file in _pointers(venv) if file.is_file()):
        return None
    if not overlay.exists():
        draft = overlay.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        _make_overlay(venv, draft, overlay, worktree)
        draft.rename(overlay)
    return overlay


def _make_overlay(venv: Path, draft: Path, overlay: Path, worktree: Worktree) -> None:
    """Makes a venv that borrows the packages of `venv`, in the folder `draft`, which will be renamed to `overlay`."""
    (draft / "bin").mkdir(parents=True)
    shutil.copy(venv / "pyvenv.cfg", draft)
    for program in venv.glob("bin/*"):
        if _is_inside(program, venv) and not program.is_symlink() and _is_text(program):
            _write_moved(program, draft / "bin" / program.name, {str(venv): str(overlay)})
        else:
            (draft / "bin" / program.name).symlink_to(program.resolve())
    # The venv stays where it is, should it lie within the checkout.
    moves = {worktree.repository: worktree.folder, str(venv): str(venv)}
    for packages in venv.glob("lib/*/site-packages"):
        own_packages = draft / packages.relative_to(venv)
        own_packages.mkdir(parents=True)
        # Python reads .pth files in the order of their names, and none in a folder that one of them adds.
        (own_packages / "0-borrowed.pth").write_bytes(os.fsencode(f"{packages}\n"))
        for file in _pointers(venv):
            if file.parent == packages and file.is_file():
                _write_moved(file, own_packages / file.name, moves)


def _pointers(venv: Path) -> Iterator[Path]:
    """Yields the venv's files in which editable installs keep the paths of their sources."""
    for pattern in _POINTERS:
        yield from _files(venv, f"lib/*/site-packages/{pattern}")


def _files(venv: Path, pattern: str) -> Iterator[Path]:
    return (file for file in venv.glob(pattern) if _is_inside(file, venv))


def _is_inside(file: Path, venv: Path) -> bool:
    """Returns whether the file lies in the venv once links are followed. A link that leads out may be a sandbox's."""
    return Path(os.path.realpath(file)).is_relative_to(os.path.realpath(venv))


def _is_text(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        return b"\0" not in opened.read(1024)


def _pattern_for(folders: list[str]) -> re.Pattern[bytes]:
    """Returns a pattern that finds any of the folders as a whole path, or the start of one. The longest wins."""
    longest_first = sorted(folders, key=len, reverse=True)
    choices = b"|".join(re.escape(os.fsencode(folder)) for folder in longest_first)
    return re.compile(rb"(?<![\w.-])(?:%b)(?=[/'\"\r\n)]|$)" % choices)


def _write_moved(source: Path, target: Path, moves: Mapping[str, str]) -> None:
    """Writes the file `source` to `target`, with each folder in `moves` replaced by its new place."""

    def new_place(found: re.Match[bytes]) -> bytes:
        return os.fsencode(moves[os.fsdecode(found[0])])

    old = source.read_bytes()
    new = _pattern_for(list(moves)).sub(new_place, old)
    if new != old and source.suffix == ".pth" and b"/__editable__" in old:
        # setuptools' strict mode points at a folder of links, each to a file of the checkout.
        message = f"{REFUSAL.format(source.name)}\n"
        new = f"import os, sys; sys.stderr.write({message!a}); os._exit(1)\n".encode()
    elif new != old:
        new = os.fsencode(_keep_runnable(os.fsdecode(new), os.fsdecode(old)))
    if new != old or source != target:
        mode = source.stat().st_mode
        target.unlink(missing_ok=True)
        target.write_bytes(new)
        target.chmod(mode)


def _keep_runnable(script: str, original: str) -> str:
    """Quotes the new path in a script, as it may be long or have spaces, as under macOS's `Application Support`."""
    shebang, _, rest = script.partition("\n")
    original_shebang = original.partition("\n")[0]
    is_unusable = " " in shebang or len(shebang) > _LONGEST_SHEBANG
    if re.fullmatch(r"#!/\S+", original_shebang) and is_unusable:
        # To sh these lines start the interpreter, and to Python they are a string.
        interpreter = shlex.quote(shebang.removeprefix("#!"))
        script = f"#!/bin/sh\n'''exec' {interpreter} \"$0\" \"$@\"\n' '''\n{rest}"
    script = re.sub(r"(?m)(?<=VIRTUAL_ENV=)/.*$", _quoted, script)
    return re.sub(r"(?m)(?<=^'''exec' )/.*(?= \"\$0\")", _quoted, script)


def _quoted(path: re.Match[str]) -> str:
    return shlex.quote(path[0])

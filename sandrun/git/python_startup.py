"""Each Python in a worktree runs this as `sitecustomize`, so that editable installs import the worktree's code.

sandrun copies this beside the worktree and adds a call of `start`. It must run on any Python 3.
"""

import os
import sys

REFUSAL = (
    "sandrun: the editable install {} would run the checkout's code, not this worktree's, and cannot be redirected; "
    "make a new environment in the worktree"
)


def _is_within(path: str, folder: str) -> bool:
    return (os.path.realpath(path) + os.sep).startswith(os.path.realpath(folder) + os.sep)


def _refuse(install: str) -> None:
    print(REFUSAL.format(install), file=sys.stderr, flush=True)
    os._exit(1)


def _unseen_installs() -> "list[str]":
    """Returns the folders that .pth files name but that do not exist, and that Python so left out of `sys.path`.

    An editable install is among them in a sandbox, which hides the checkout.
    """
    lines = []
    for folder in sys.path:
        if not (folder.endswith("-packages") and os.path.isdir(folder)):
            continue
        for name in sorted(os.listdir(folder)):
            if name.endswith(".pth") and os.access(os.path.join(folder, name), os.R_OK):
                with open(os.path.join(folder, name), "rb") as file:
                    lines += os.fsdecode(file.read()).splitlines()
    return [line for line in lines if os.path.isabs(line) and not os.path.exists(line)]


def _redirect(checkout: str, worktree: str) -> None:
    """Replaces the checkout's source folders by the worktree's, in `sys.path` and in the import hooks of installs."""

    def is_source(path: str) -> bool:
        # The interpreter and its packages, or sandrun's own folders, may lie in the checkout too.
        prefixes = [each for each in (sys.prefix, sys.base_prefix) if not _is_within(checkout, each)]
        is_other = any(_is_within(path, each) for each in (os.path.dirname(worktree), *prefixes))
        return _is_within(path, checkout) and not is_other and not path.endswith("-packages")

    def moved(path: str) -> str:
        if not (os.path.isabs(path) and is_source(path)):
            return path
        there = os.path.normpath(os.path.join(worktree, os.path.relpath(os.path.realpath(path), checkout)))
        if "__editable__" in path and not os.path.exists(there):
            _refuse(path)
        return there

    # A folder on PYTHONPATH that the worktree lacks stays, as it is the user's own choice, such as an ignored one.
    chosen = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    for position, path in enumerate(sys.path):
        if path not in chosen or os.path.exists(moved(path)):
            sys.path[position] = moved(path)
    sys.path += [moved(path) for path in _unseen_installs() if is_source(path)]
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__") and hasattr(module, "MAPPING"):  # This is setuptools' finder.
            module.MAPPING.update({package: moved(path) for package, path in module.MAPPING.items()})
            for paths in getattr(module, "NAMESPACES", {}).values():
                paths[:] = map(moved, paths)
        elif name == "editables.redirector":
            files = module.RedirectingFinder._redirections
            files.update({package: moved(path) for package, path in files.items()})
        elif name.startswith("_") and name.endswith(("_editable", "_editable_loader")):
            # The builds of meson-python and scikit-build-core hold the checkout's path.
            with open(str(module.__file__), "rb") as file:
                if os.fsencode(checkout + os.sep) in file.read():
                    _refuse(name)


def start(checkout: str, worktree: str) -> None:
    """Redirects imports, unless Python was started in the checkout itself. Then runs any other `sitecustomize`."""
    here = os.getcwd()
    if _is_within(here, os.path.dirname(worktree)) or not _is_within(here, checkout):
        _redirect(checkout, worktree)
    # This file hides the interpreter's own `sitecustomize`, which must still run.
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = ours

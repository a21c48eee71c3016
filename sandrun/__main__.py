"""The `sandrun` program."""

import gc
import signal
import sys
from types import ModuleType


def _skip_pydantic_plugins() -> None:
    """Looking for them is a twentieth of a short run. Pydantic's own switch is a variable that nodes would inherit."""
    loader = ModuleType("pydantic.plugin._loader")
    vars(loader)["get_plugins"] = tuple
    sys.modules[loader.__name__] = loader


def main() -> None:
    # Before the slow imports: an early Ctrl-C must end us by that signal, not by a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # If our parent ignored it, the kernel would discard the exit codes of our children.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Importing makes many objects and next to no garbage. A run collects more often again.
    gc.set_threshold(300_000)
    _skip_pydantic_plugins()
    from sandrun.cli.app import run_command_line

    run_command_line()


if __name__ == "__main__":
    main()

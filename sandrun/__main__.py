"""The `sandrun` program."""

import gc
import signal


def main() -> None:
    # Before the slow imports: an early Ctrl-C must end us by that signal, not by a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # If our parent ignored it, the kernel would discard the exit codes of our children.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Importing makes many objects and next to no garbage. A run collects more often again.
    gc.set_threshold(300_000)
    from sandrun.cli.app import run_command_line

    run_command_line()


if __name__ == "__main__":
    main()

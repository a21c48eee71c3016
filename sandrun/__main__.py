"""The `sandrun` program."""

import gc
import signal


def main() -> None:
    # Before the slow imports: an early Ctrl-C must end us by that signal, not by a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Importing and loading make no garbage to speak of. A run turns the collector on again.
    gc.disable()
    from sandrun.cli.app import run_command_line

    run_command_line()


if __name__ == "__main__":
    main()

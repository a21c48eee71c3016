"""The signals that end a run. The runner and the harness above it must agree on them."""

import signal


def ending_signals() -> list[signal.Signals]:
    # Under nohup, a closed terminal is meant to change nothing.
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hangup]

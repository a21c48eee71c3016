"""Starts `sandrun` as a real process, forked from a server that has done its imports, which is most of a short run."""

import multiprocessing
import os
import pkgutil
import selectors
import sys
import time
from functools import cache

import sandrun

# The interpreter reads these as it starts, so a test that sets one needs a new interpreter.
_READ_AT_START = ("PYTHON", "LC_", "LANG")


def can_fork(options):
    changed = {name for name, value in options["env"].items() if (name, value) != ("LANG", "C.UTF-8")}
    is_plain = set(options) == {"cwd", "env"} and not any(name.startswith(_READ_AT_START) for name in changed)
    return is_plain and not os.environ.get("SANDRUN_TEST_NO_FORK")


@cache
def _server():
    context = multiprocessing.get_context("forkserver")
    modules = [each.name for each in pkgutil.walk_packages(sandrun.__path__, "sandrun.")]
    context.set_forkserver_preload([*modules, "tests.support.warm_up"])
    return context


def _become_sandrun(arguments, cwd, env, stdout, stderr):
    from sandrun.__main__ import main

    for number, descriptor in enumerate((os.open(os.devnull, os.O_RDONLY), stdout.fileno(), stderr.fileno())):
        os.dup2(descriptor, number)
    stdout.close()
    stderr.close()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    sys.argv = ["sandrun", *arguments]
    main()


def run_forked(arguments, cwd, env, seconds):
    """Returns the exit code, stdout and stderr."""
    pipes = [_server().Pipe(duplex=False) for _ in range(2)]
    process = _server().Process(target=_become_sandrun, args=(arguments, cwd, env, *(end for _, end in pipes)))
    process.start()
    printed = {reader: bytearray() for reader, _ in pipes}
    deadline = time.monotonic() + seconds
    try:
        with selectors.DefaultSelector() as selector:
            for reader, writer in pipes:
                writer.close()
                selector.register(reader, selectors.EVENT_READ)
            while selector.get_map():
                ready = selector.select(deadline - time.monotonic())
                assert ready, "sandrun never ended"
                for key, _ in ready:
                    printed[key.fileobj] += (chunk := os.read(key.fd, 1 << 20))
                    if not chunk:
                        selector.unregister(key.fileobj)
        process.join(seconds)
        return process.exitcode, *printed.values()
    finally:
        if process.is_alive():
            process.kill()

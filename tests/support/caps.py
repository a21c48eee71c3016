"""Runs sandrun where a cost without bound ends as a failure."""

import shlex


def under_a_cap(project, *arguments):
    """1 GiB of memory and 100 s of processor time, for it and for each process that it starts."""
    return project.shell(f"ulimit -v {1024 * 1024} -t 100; sandrun {shlex.join(map(str, arguments))}")

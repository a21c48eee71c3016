"""A node in a container, beside a bare `podman run` of the same command."""

import shlex

from tests.benchmarks.bench import Row
from tests.support.containers import IMAGE, engine_variables, has_image


def container(bench):
    if not has_image(IMAGE):
        raise SystemExit(f"this case needs an ordinary user whose Podman has {IMAGE}; see docs/development.md")
    env, folder = engine_variables(bench.root), bench.repo
    flags = ["--rm", "--interactive", "--userns=keep-id", "--network=host", f"--volume={folder}:{folder}"]
    bare = shlex.join(["podman", "run", *flags, f"--workdir={folder}", IMAGE, "bash", "-c", "true"])

    def chain(count):
        nodes = {f"command-{number}": {"run": "true"} for number in range(count)}
        return bench.sandrun(f"container-{count}", nodes, sandbox={"type": "podman", "image": IMAGE})

    contenders = chain(1), chain(6), ["sh", "-ec", "; ".join([bare] * 5)]
    one, six, five_bare = bench.medians(*(bench.timed(argv, env=env) for argv in contenders))
    ours, theirs = (six - one) / 5, five_bare / 5
    figures = f"{ours * 1000:.0f} ms; bare {theirs * 1000:.0f} ms; a whole run of one node {one:.2f} s"
    yield Row("Each further node in a container", figures, ours / theirs, 1.2, "times `podman run`")

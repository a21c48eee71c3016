"""Each stated limit, just within and just past it, under a cap on memory and processor time."""

import json

import pytest

from tests.support.agents import fake_claude, one_agent
from tests.support.server import reply

MIB = 2**20


def capped(project, workflow):
    (project.dir / "flow.yaml").write_text(workflow if isinstance(workflow, str) else json.dumps(workflow))
    return project.shell(f"ulimit -v {1024 * 1024} -t 100; sandrun run --json flow.yaml")


def file_size(project, server, size):
    return "nodes: {a: {value: 1}}\n".ljust(size, "#")


def nodes(project, server, count):
    return "x-node: &n {value: 1}\nnodes:\n" + "".join(f"  n{number}: *n\n" for number in range(count))


def groups(project, server, depth):
    node = {"value": 1}
    for level in range(depth):
        node = {"nodes": {f"n{level}": node}}
    return {"nodes": {"outermost": node}}


def items(project, server, count):
    return {"nodes": {"a": {"for_each": f"range({count})", "value": "{{ item }}"}}}


def event_line(project, server, size):
    fake_claude(project, f"print('{{\"a\":\"' + 'x' * ({size} - 8) + '\"}}'); answer('Done.')")
    return one_agent()


def http_body(project, server, size):
    server.routes["/"] = reply(200, b"x" * size)
    return {"nodes": {"a": {"http": server.url, "timeout": 100}}, "output": ""}


def value(project, server, size):
    big = {"run": f"head -c {size} /dev/zero | tr '\\0' x"}
    return {"nodes": {"a": big, "b": {"value": "{{ nodes.a.output | length }}"}}}


@pytest.mark.parametrize(
    ("make", "limit", "code", "named"),
    [
        (file_size, 5 * MIB, 2, "5 MiB"),
        (nodes, 10_000, 2, "10,000 nodes"),
        (groups, 20, 2, "20 levels"),
        (items, 10_000, 1, "10,000"),
        (event_line, 64 * MIB, 1, "64 MiB"),
        (http_body, 64 * MIB, 1, "64 MiB"),
        (value, 16 * MIB, 1, "16 MiB"),
    ],
)
def test_the_limit_itself_works_and_one_more_is_refused(project, server, make, limit, code, named):
    capped(project, make(project, server, limit)).exits(0)
    assert f"limit of {named}" in capped(project, make(project, server, limit + 1)).exits(code).error["message"]


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("{{ 9 ** (9 ** 9) }}", "4,000 digits"),
        ("{{ (10 ** 3000) * (10 ** 3000) }}", "4,000 digits"),
        ("{{ [0] * 10 ** 9 }}", "64 MiB"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "10s of work"),
    ],
)
def test_a_template_cannot_take_all_the_memory_or_time(project, template, named):
    assert f"limit of {named}" in capped(project, {"nodes": {"a": {"value": template}}}).exits(1).error["message"]


def test_a_max_parallel_that_the_descriptor_limit_cannot_hold_is_lowered(repo):
    repo.write(
        "flow.yaml", {"max_parallel": 500, "nodes": {"a": {"for_each": "range(60)", "run": "sleep 0.2; echo x"}}}
    )
    ran = repo.shell("ulimit -n 128; sandrun run flow.yaml --json").exits(0)
    assert ran.output == ["x"] * 60 and "allows 12 processes at once, not 500" in ran.err

"""Each stated limit, just within and just past it, under a cap on memory and processor time."""

import json
import sys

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
@pytest.mark.slow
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
@pytest.mark.slow
def test_a_template_cannot_take_all_the_memory_or_time(project, template, named):
    assert f"limit of {named}" in capped(project, {"nodes": {"a": {"value": template}}}).exits(1).error["message"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's memory")
def test_any_huge_result_is_a_template_error_that_leaves_the_memory_alone(project):
    doubling = "{% set n = namespace(x=START) %}{% for _ in range(40) %}{% set n.x = n.x + n.x %}{% endfor %}"
    huge = [
        *("'x' | center(10**10)", "'x' | center(10**8)", "'a\\nb' | indent(10**10)", "'%9999999999s' % 'x'"),
        *("'{:>9999999999}'.format(1)", "'x'.ljust(10**10)", "'1'.zfill(10**10)", "[1] | batch(10**10, 0) | list"),
        *("('x' * 10**5) | replace('x', 'y' * 10**5)", "range(10**5) | join('x' * 10**5)", "['x' * 10**6] * 10**5"),
        *("[[1]] | tojson(10**10)", "('x ' * 10**4) | wordwrap(1, wrapstring='y' * 10**6)"),
    ]
    templates = [f"{{{{ {each} }}}}" for each in huge] + [doubling.replace("START", each) for each in ("'x'", "[1]")]
    nodes = {f"n{index}": {"value": template, "on_error": "continue"} for index, template in enumerate(templates)}
    after = {"run": "ulimit -d; grep VmHWM /proc/$(cat $SIDE/runner)/status"}
    (project.dir / "flow.yaml").write_text(json.dumps({"nodes": {**nodes, "after": after}}))
    ran = project.shell("ulimit -v 3000000; echo $$ > $SIDE/runner; exec sandrun run --json flow.yaml").exits(0)
    for name, template in zip(nodes, templates, strict=True):
        error = ran.nodes[name]["error"]
        assert error["type"] == "TemplateError" and "passes the limit of" in error["message"], template
    commands_limit, _, peak_kib, _ = ran.output.split()
    assert commands_limit == "unlimited" and int(peak_kib) < 650 * 1024


def test_a_max_parallel_that_the_descriptor_limit_cannot_hold_is_lowered(repo):
    repo.write(
        "flow.yaml", {"max_parallel": 500, "nodes": {"a": {"for_each": "range(60)", "run": "sleep 0.2; echo x"}}}
    )
    ran = repo.shell("ulimit -n 128; sandrun run flow.yaml --json").exits(0)
    assert ran.output == ["x"] * 60 and "allows 12 processes at once, not 500" in ran.err

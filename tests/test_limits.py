"""Each stated limit, just within and just past it, under a cap on memory and processor time."""

import json
import sys

import pytest

from tests.support.agents import fake_claude, one_agent
from tests.support.caps import under_a_cap
from tests.support.server import reply

MIB = 2**20
ONE_NODE = "nodes: {a: {value: 1}}\n"


def capped(project, workflow, command="run --json"):
    (project.dir / "flow.yaml").write_text(workflow if isinstance(workflow, str) else json.dumps(workflow))
    return under_a_cap(project, *command.split(), "flow.yaml")


def file_size(project, server, size):
    return ONE_NODE.ljust(size, "#")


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


def settings_size(project, size):
    project.write(".sandrun/settings.yaml", "secrets: [A]\n".ljust(size, "#"))
    return ONE_NODE


def cases_size(project, size):
    project.write("flow.test.yaml", "cases: {one: {expect: {output: 1}}}\n".ljust(size, "#"))
    return ONE_NODE


def uses(project, count, used=ONE_NODE):
    project.write("used.yaml", used)
    return {"nodes": {f"n{number}": {"uses": "used.yaml"} for number in range(count)}}


def used_depth(project, depth):
    for level in range(1, depth + 1):
        project.write(f"{level}.yaml", {"nodes": {"a": {"uses": f"{level + 1}.yaml"}}} if level < depth else ONE_NODE)
    return {"nodes": {"a": {"uses": "1.yaml"}}}


def used_text(project, count):
    return uses(project, count, ONE_NODE.ljust(4 * MIB - 1000, "#"))


def used_settings(project, count):
    settings_size(project, 4 * MIB - 1000)
    return uses(project, count)


def prompts(count):
    return {"nodes": {f"n{number}": {"agent": "echo", "prompt_file": "0.md"} for number in range(count)}}


def included_depth(project, depth):
    for level in range(depth + 1):
        project.write(f"{level}.md", f"{{% include '{level + 1}.md' %}}" if level < depth else "Do it.")
    return prompts(1)


def included_size(project, size):
    project.write("0.md", own := "{% include '1.md' %}")
    project.write("1.md", "x" * (size - len(own)))
    return prompts(1)


def included_text(project, count):
    included_size(project, 4 * MIB - 1000)
    return prompts(count)


def includes_of_nothing(project, count):
    """They add no text to the prompt, and still take work."""
    project.write("0.md", "Do it." + f"{{% include 'empty.md'{' ' * 4000} %}}" * 1024)
    project.write("empty.md", "")
    return prompts(count)


@pytest.mark.parametrize(
    ("make", "command", "limit", "named"),
    [
        (settings_size, "run", 5 * MIB, "5 MiB"),
        (cases_size, "test", 5 * MIB, "5 MiB"),
        (uses, "validate", 1000, "1,000 `uses`"),
        (used_depth, "run", 10, "10 files"),
        (used_text, "validate", 8, "500,000 values or 32 MiB"),
        (used_settings, "validate", 8, "500,000 values or 32 MiB"),
        (included_depth, "run", 10, "10 files"),
        (included_size, "validate", 5 * MIB, "5 MiB"),
        (included_text, "validate", 8, "32 MiB"),
        (includes_of_nothing, "validate", 8, "32 MiB"),
    ],
)
@pytest.mark.slow
def test_a_limit_on_further_files_works_and_one_more_is_refused(project, make, command, limit, named):
    capped(project, make(project, limit), command).exits(0)
    refused = capped(project, make(project, limit + 1), command).exits(2)
    assert f"limit of {named}" in refused.err + refused.out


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
@pytest.mark.slow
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


@pytest.mark.slow
def test_a_max_parallel_that_the_descriptor_limit_cannot_hold_is_lowered(repo):
    repo.write(
        "flow.yaml", {"max_parallel": 500, "nodes": {"a": {"for_each": "range(60)", "run": "sleep 0.2; echo x"}}}
    )
    ran = repo.shell("ulimit -n 128; sandrun run flow.yaml --json").exits(0)
    assert ran.output == ["x"] * 60 and "allows 12 processes at once, not 500" in ran.err

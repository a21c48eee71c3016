"""`run` nodes: their scripts, arguments, output and errors."""

import sys

import pytest

HOSTILE = "'single' \"double\" $(touch pwned) `touch pwned` {{ 7 * 7 }} {% raw %} "
HOSTILE += "[red]x[/src/x] \x1b[31m\x1b]0;t\x07 \\n é\nline"


def command(script, **keys):
    return {"nodes": {"it": {"run": script, **keys}}}


def test_an_input_reaches_a_prompt_an_argv_item_an_env_value_and_stdin_unchanged(project):
    value = "{{ inputs.text }}"
    nodes = {
        "prompt": {"agent": "echo", "prompt": value},
        "argv": {"run": ["printf", "%s", value]},
        "env": {"run": 'printf %s "$TEXT"', "env": {"TEXT": value}},
        "stdin": {"run": "cat", "stdin": value},
        "second-hand": {"agent": "echo", "prompt": "{{ nodes.env.output }}"},
    }
    ran = project.run({"inputs": {"text": {}}, "nodes": nodes}, "-i", f"text={HOSTILE}", "-v").exits(0)
    assert [node["output"] for node in ran.nodes.values()] == [HOSTILE] * 5
    assert not (project.dir / "pwned").exists()
    assert "[red]x[/src/x]" in ran.err and "\x1b" not in ran.err


def test_output_is_stdout_less_trailing_newlines(project):
    assert project.run(command(r"printf ' a\n\nb \n\n'; echo noise >&2")).exits(0).output == " a\n\nb "


@pytest.mark.parametrize("script", ["false; echo went on", "false | cat"])
def test_a_script_stops_at_its_first_failure(project, script):
    assert project.run(command(script)).exits(1).error["type"] == "CommandError"


def test_a_failure_shows_the_tails_of_both_streams(project):
    error = project.run(command("seq 100; echo broken >&2; exit 3")).exits(1).error
    assert error["exit_code"] == 3
    assert error["detail"] == "stdout:\n" + "\n".join(map(str, range(81, 101))) + "\nstderr:\nbroken"


def test_go_templates_in_a_script_pass_untouched(project):
    script = """echo '{{.ID}} {{index .Labels "env.x"}} {{ .item }}'"""
    assert project.run(command(script)).exits(0).output == '{{.ID}} {{index .Labels "env.x"}} {{ .item }}'


def test_stdin_is_closed_and_a_closed_pipe_is_no_error_message(project):
    ran = project.run(command("cat; (yes || true) | head -1")).exits(0)
    assert ran.output == "y"
    assert project.sandrun("logs", "last").out == "==> it stdout <==\ny\n"


def test_env_and_cwd_are_inherited_from_groups(project):
    (project.dir / "a/b").mkdir(parents=True)
    workflow = """
        env: {ONE: top, TWO: top, DEBUG: true}
        nodes:
          group:
            cwd: a
            env: {TWO: "group of {{ env.ONE }}"}
            nodes:
              it: {run: 'echo "$ONE, $TWO, $DEBUG, $PWD"', cwd: b}
    """
    assert project.run(workflow).exits(0).output == f"top, group of top, true, {project.dir}/a/b"


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ({"run": ["no-such-program"]}, "no-such-program could not be started: it is not on PATH"),
        ({"run": ["{{ '' }}", "argument"]}, "the program's name is empty"),
        ({"run": ["./flow.yaml"]}, "Permission denied"),
        ({"run": "true", "cwd": "nowhere"}, "nowhere does not exist"),
        ({"run": ["true", "{{ 'x' * 3000000 }}"]}, "pass it through `stdin`"),
        ({"run": "true", "env": {"X": "a\0b"}}, "the variable X holds a NUL"),
        ({"run": "kill -KILL $$"}, "was killed by signal 9"),
        ({"run": "echo waiting; sleep 1000", "idle_timeout": 2}, "the last thing seen was: waiting"),
    ],
)
def test_a_command_that_cannot_run_says_why(project, node, cause):
    assert cause in project.run({"nodes": {"it": node}}).exits(1).error["message"]


def test_many_commands_at_once_fit_a_low_descriptor_limit_and_keep_it(project):
    script = "mark; until [ $(wc -l < $SIDE/marks) -ge 30 ]; do sleep 0.1; done; ulimit -Sn"
    project.write("flow.yaml", {"max_parallel": 30, **command(script, for_each="range(30)")})
    assert project.shell("ulimit -Sn 64; sandrun run flow.yaml --json").exits(0).output == ["64"] * 30


def test_a_resumed_command_keeps_the_users_descriptor_limit_too(project):
    project.run(command("switch go; ulimit -Sn")).exits(1)
    project.flip("go")
    assert project.shell("ulimit -Sn 64; sandrun resume last --json").exits(0).output == "64"


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of peak memory")
@pytest.mark.slow
def test_memory_stays_flat_however_much_a_command_prints(project):
    peak = "grep VmHWM /proc/$(cat $SIDE/runner)/status | tr -dc 0-9"
    nodes = {"before": {"run": peak}, "flood": {"run": "head -c 300000000 /dev/zero"}, "after": {"run": peak}}
    project.write("flow.yaml", {"nodes": nodes, "output": "{{ nodes.after.output | int - nodes.before.output | int }}"})
    grown_kib = int(project.shell("echo $$ > $SIDE/runner; exec sandrun run flow.yaml").exits(0).out)
    assert grown_kib < 20_000
    project.sandrun("clean", "--keep", "0").exits(0)


def test_a_huge_output_is_printed_whole_but_refused_in_a_template(project):
    nodes = {"big": {"run": "head -c 20000000 /dev/zero | tr '\\0' x"}}
    project.write("flow.yaml", {"nodes": nodes})
    assert project.sandrun("run", "flow.yaml").exits(0).out == "x" * 20_000_000 + "\n"
    ran = project.run({"nodes": nodes, "output": "{{ nodes.big.output | length }}"}).exits(1)
    assert "passes the limit of 16 MiB" in ran.error["message"]


def test_a_closed_pipe_is_named(project):
    ran = project.run({"nodes": {"a": {"run": "yes | head -1"}}}).exits(1)
    assert ran.error["exit_code"] == 141 and "a pipe that its reader had closed" in ran.err

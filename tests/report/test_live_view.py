"""The live view, on a pseudo-terminal."""

import re
import signal

import pytest

from tests.support.agents import fake_claude, one_agent
from tests.support.terminal import Terminal

RUN = "exec sandrun run flow.yaml"
WAIT = "while not switch('go'): time.sleep(0.01)"


@pytest.mark.slow
def test_it_shows_the_tree_and_what_the_agent_does_then_a_summary(project):
    fake_claude(project, f"say('Looking.', 1500); tool()\n{WAIT}\nanswer('Done.', tokens=2000)")
    fix = {"repeat": {"max": 5, "until": "true"}, **one_agent(idle_timeout="7m")}
    project.write("flow.yaml", {"nodes": {"first": {"run": "true"}, "fix": fix, "last": {"run": "echo the end"}}})
    terminal = Terminal(project, RUN, columns=120)
    screen = terminal.shows("Edit a.py", "of 7m")
    assert re.search(
        r"✓ first .*\n● fix .* round 1 of 5\n└ ● round 1 .*\n"
        r"  └ ● ask +\d+s +1.5k tok +claude · idle \d+s of 7m · Edit a.py\n○ last\n\d+s · 1.5k tok$",
        screen,
    ), screen
    project.flip("go")
    screen = terminal.ends(0)
    pattern = r"Starting run \w+ of flow\n✓ first .*\n✓ fix .* 2k tok \$0.25 +1 round\n✓ last .*\nRun .*\n.*\nthe end"
    assert re.fullmatch(pattern, screen), screen


@pytest.mark.slow
def test_it_shows_the_clis_own_retries_and_streamed_text_as_text(project):
    script = f"""
        retry(529); retry(529)
        while not switch('recover'): time.sleep(0.01)
        for text in ("one\\n[/src/x] list[int] \\x1b[2J", "key ", "hunter2-", "hunter2 end"):
            emit(type="stream_event", event={{"type": "content_block_delta", "delta": {{"text": text}}}})
            time.sleep(0.2)
        {WAIT}
        answer("Done.")
    """
    fake_claude(project, script)
    project.write("flow.yaml", one_agent())
    terminal = Terminal(project, RUN, env={"MY_TOKEN": "hunter2-hunter2"})
    terminal.shows("CLI retry 2: some_error (HTTP 529)")
    project.flip("recover")
    assert "retry" not in terminal.shows("Starting", "[/src/x] list[int] key ***[secret:MY_TOKEN]")
    project.flip("go")
    terminal.ends(0)
    assert b"hunter2" not in terminal.printed


@pytest.mark.parametrize("columns", [20, 80, 200])
@pytest.mark.slow
def test_500_nodes_fit_and_the_running_ones_stay_in_sight(project, columns):
    nodes = {f"step-{number}": {"value": number} for number in range(500)}
    nodes["step-300"] = {"for_each": "range(50)", "env": {"I": "{{ item }}"}}
    nodes["step-300"]["run"] = "printf '日本🎉%.0s' {1..99}; [ $I -lt 10 ] || await go"
    project.write("flow.yaml", {"nodes": nodes, "output": ""})
    terminal = Terminal(project, RUN, columns)
    screen = terminal.shows("○ step-301", *(["10/50", "step-300[13]", "not shown: 2"] if columns > 20 else []))
    assert len(screen.splitlines()) <= 25 and screen.count("● step-300 ") == 1
    project.flip("go")
    screen = terminal.ends(0)
    last_frame, _, summary = screen.partition("\nRun ")
    assert "✓ step-499" in last_frame and "●" not in screen and len(last_frame.splitlines()) <= 22 and summary


def test_an_error_is_whole_and_its_paths_are_neither_wrapped_nor_boxed(project):
    cause = "a long cause " * 20
    project.write("flow.yaml", {"nodes": {"a": {"run": f"echo {cause} >&2; exit 3"}, "b": {"run": "true"}}})
    terminal = Terminal(project, RUN, columns=40)
    assert re.search(r"✗ a .*…\n○ b", terminal.ends(1))
    (folder,) = project.run_folders
    for line in (cause.strip(), f"  log       {folder}/attempt-1/001-a", f"  resume    sandrun resume {folder.name}"):
        assert f"\n{line}\r\n" in terminal.printed.decode()


@pytest.mark.parametrize("command", ["run", "retry"])
def test_ctrl_c_leaves_one_last_frame(project, command):
    project.write("flow.yaml", {"nodes": {"wait": {"run": "echo waiting; sleep 1000"}}})
    terminal = Terminal(project, f"exec sandrun {command} flow.yaml")
    terminal.shows("● wait", "waiting")
    terminal.type(b"\x03")
    screen = terminal.ends(-signal.SIGINT)
    assert "■ wait" in screen and "●" not in screen and "sandrun resume" in screen


def test_even_sigkill_leaves_the_terminal_as_it_was(project):
    project.write("flow.yaml", {"nodes": {"wait": {"run": "sleep 1000"}}})
    terminal = Terminal(project, "(await go; kill -9 $$) & exec sandrun run flow.yaml")
    terminal.shows("● wait")
    project.flip("go")
    terminal.ends(-signal.SIGKILL)


@pytest.mark.slow
def test_a_resume_shows_what_it_reuses_and_what_was_handled(repo):
    nodes = {
        "group": {"worktree": True, "nodes": {"inner": {"run": "true"}}},
        "optional": {"run": "false", "on_error": "continue"},
        "unwanted": {"when": "false", "run": "true"},
        "gate": {"run": "switch go", "worktree": True},
    }
    repo.run({"nodes": nodes}).exits(1)
    repo.flip("go")
    screen = Terminal(repo, "sandrun resume last").ends(0)
    assert re.search(r"\n✓ group +reused\n! optional +reused\n- unwanted +skipped\n✓ gate +\S+\nRun", screen), screen


def test_verbose_lines_scroll_above_the_view(project):
    project.write("flow.yaml", {"nodes": {"count": {"run": "seq 60; await go"}}, "output": ""})
    terminal = Terminal(project, f"{RUN} -v")

    terminal.shows("| 60\n● count")
    project.flip("go")
    screen = terminal.ends(0)
    assert screen.splitlines()[1:61] == [f"[count] | {number}" for number in range(1, 61)] and "●" not in screen


@pytest.mark.parametrize(("env", "is_coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_no_color(project, env, is_coloured):
    project.write("flow.yaml", one_agent("echo"))
    terminal = Terminal(project, RUN, env=env)
    assert "✓ ask" in terminal.ends(0)
    assert bool(re.search(rb"\x1b\[[\d;]*m", terminal.printed)) == is_coloured


@pytest.mark.parametrize(
    "script",
    [
        f"{RUN} --plain",
        f"{RUN} --events /dev/stderr",
        f"CI=true {RUN}",
        f"TERM=dumb {RUN}",
        "set -m; sandrun run flow.yaml & wait",
        "set -m; sandrun retry flow.yaml & wait",
    ],
)
def test_where_it_must_not_draw_there_are_plain_lines(project, script):
    project.write("flow.yaml", one_agent("echo"))
    screen = Terminal(project, script).ends(0)
    assert "[ask] succeeded" in screen and "✓" not in screen

"""Clocks and signals hold while the runner's reader stalls, and stand still while the runner is suspended."""

import json
import os
import signal
import sys
import time

import psutil
import pytest

from tests.support.agents import fake_claude, one_agent
from tests.support.project import is_alive, wait_for
from tests.support.server import reply
from tests.support.terminal import Terminal

LINES = 300_000
LOUD = {"run": f"seq {LINES}; mark loud"}
TIDY = {"tidy": {"run": "mark tidied"}}


def is_stopped(process):
    return psutil.Process(process.pid).status() == psutil.STATUS_STOPPED


def start_as_a_job(project, *arguments):
    """In a process group of its own that is not orphaned, as a shell starts it, so that SIGTSTP stops it."""
    reset = "import os, signal, sys; signal.signal(signal.SIGTSTP, signal.SIG_DFL); os.execvp('sandrun', sys.argv[1:])"
    return project.start(sys.executable, "-c", reset, "sandrun", *arguments, process_group=0)


@pytest.mark.slow
def test_a_timeout_rings_while_nobody_reads_stderr_and_no_line_is_lost(project):
    nodes = {"loud": LOUD, "slow": {"run": "sleep 1000", "timeout": 0.2}}
    runner = project.start_run({"nodes": nodes, "finally": TIDY}, "-v")
    wait_for(lambda: "tidied" in project.marks)
    lines = project.finish(runner).exits(1).err.splitlines()
    assert [line[9:] for line in lines if line.startswith("[loud] | ")] == [str(n + 1) for n in range(LINES)]
    assert "did not finish within its timeout" in "\n".join(lines[-10:])


@pytest.mark.parametrize("command", ["run", "retry"])
@pytest.mark.slow
def test_a_signal_ends_a_run_whose_output_nobody_reads(project, command):
    project.write("flow.yaml", {"nodes": {"loud": LOUD, "slow": {"run": "mark slow; sleep 1000"}}, "finally": TIDY})
    reader, writer = os.pipe()
    runner = project.start("sandrun", command, "flow.yaml", "-v", "--json", stdout=writer, stderr=writer)
    wait_for(lambda: "slow" in project.marks)
    runner.terminate()
    project.finish(runner).exits(-signal.SIGTERM)
    assert (project.marks[-1], project.events()[-1]["status"]) == ("tidied", "interrupted")
    os.close(reader)
    os.close(writer)


def test_a_terminal_stopped_by_ctrl_s_holds_nothing_up_and_shows_the_error_after_ctrl_q(project):
    nodes = {"first": {"run": "await go; seq 50"}, "slow": {"run": "sleep 1000", "timeout": 0.2}}
    project.write("flow.yaml", {"nodes": nodes, "finally": TIDY})
    terminal = Terminal(project, "sandrun run flow.yaml -v")
    terminal.shows("first")
    terminal.type(b"\x13")
    project.flip("go")
    wait_for(lambda: project.marks)
    terminal.type(b"\x11")
    assert "did not finish within its timeout" in terminal.ends(1)


@pytest.mark.slow
def test_a_backlog_is_not_kept_in_memory(project):
    loud = {"run": "head -c 150000000 /dev/zero | tr '\\0' x; mark loud; await go"}
    runner = project.start_run({"nodes": {"loud": loud}, "output": ""}, "-v")
    wait_for(lambda: project.marks)
    assert psutil.Process(runner.pid).memory_info().rss < 100 * 2**20


@pytest.mark.parametrize(("command", "number"), [("run", signal.SIGSTOP), ("retry", signal.SIGTSTP)])
@pytest.mark.slow
def test_no_clock_counts_the_time_spent_suspended(project, server, command, number):
    limit = 4

    def answer_late(request):
        wait_for((project.side / "go").exists)
        reply(200)(request)

    fake_claude(project, "say('<promise>COMPLETE</promise>'); os.system('mark agent; await go'); result('Done.')")
    waits = {"run": "mark command; await go", "timeout": limit, "idle_timeout": limit}
    nodes = {
        "group": {"timeout": limit, "nodes": {"command": waits}},
        "call": {"needs": [], "http": server.url, "timeout": limit},
        **one_agent(needs=[], completion_timeout=limit)["nodes"],
    }
    server.routes["/"] = answer_late
    project.write("flow.yaml", {"timeout": limit, "nodes": nodes})
    job = start_as_a_job(project, command, "flow.yaml", "--json")
    wait_for(lambda: len(project.marks) == 2 and server.requests)
    runner = job if command == "run" else psutil.Process(job.pid).children()[0]
    job.send_signal(number)
    wait_for(lambda: is_stopped(job) and is_stopped(runner))
    time.sleep(limit)  # The suspension itself.
    job.send_signal(signal.SIGCONT)
    wait_for(lambda: not is_stopped(runner))
    project.flip("go")
    ran = project.finish(job).exits(0)
    assert (json.loads(ran.out)["attempt"], "did not exit" in ran.err) == (1, False)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can wake a process when a pipe closes")
def test_a_harness_that_is_killed_while_suspended_leaves_no_stopped_runner(project):
    project.write("flow.yaml", {"nodes": {"a": {"run": "mark a; sleep 1000"}}, "finally": TIDY})
    harness = start_as_a_job(project, "retry", "flow.yaml")
    wait_for(lambda: project.marks)
    (runner,) = psutil.Process(harness.pid).children()
    harness.send_signal(signal.SIGTSTP)
    wait_for(lambda: is_stopped(harness) and is_stopped(runner))
    harness.kill()
    wait_for(lambda: not is_alive(runner.pid))
    assert project.marks == ["a", "tidied"]


@pytest.mark.slow
def test_a_timeout_rings_while_nobody_reads_the_events_and_none_is_lost(project):
    nodes = {"many": {"for_each": "range(500)", "value": 1}, "slow": {"run": "sleep 1000", "timeout": 0.2}}
    runner = project.start_run({"nodes": nodes, "finally": TIDY}, "--events", "/dev/stderr")
    wait_for(lambda: project.marks)
    lines = project.finish(runner).exits(1).err.splitlines()
    assert [json.loads(line) for line in lines if line.startswith("{")] == project.events()


@pytest.mark.slow
def test_the_stall_clock_does_not_count_the_time_spent_suspended(project):
    fake_claude(project, "retry(500); os.system('await go'); retry(500); os.system('await end'); answer('Done.')")
    runner = project.start_run(one_agent(stall_timeout=3))

    def notices():
        return sum(event.get("kind") == "retry" for event in project.events()) if project.run_folders else 0

    wait_for(notices)
    runner.send_signal(signal.SIGSTOP)
    time.sleep(3)  # The suspension itself.
    runner.send_signal(signal.SIGCONT)
    project.flip("go")
    wait_for(lambda: notices() == 2)
    project.flip("end")
    project.finish(runner).exits(0)

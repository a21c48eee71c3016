"""`sandrun stop`."""

import os
import re
import shutil
import signal
import subprocess

import psutil
import pytest

from tests.support.project import ROOT, is_alive, wait_for, whole_lines
from tests.support.terminal import Terminal

HANGS = """
nodes:
  work: {run: mark $$; await never}
finally:
  last: {run: mark last}
"""
SLOW_TO_END = HANGS.replace("mark last", "mark last; await go; mark done")
FAILS = "nodes: {work: {run: mark try; false}}"
(LOOP,) = re.findall(r"(?m)^until .*wait last.*", (ROOT / "docs/ci.md").read_text())


def start(project, workflow, *command):
    project.write("flow.yaml", workflow)
    process = project.start("sandrun", *command or ["run"], "flow.yaml")
    wait_for(lambda: project.marks)
    return process


def stop(project, *flags, **options):
    return project.sandrun("stop", "last", *flags, **options).exits(0).err


def await_suspension(process):
    wait_for(lambda: process.status() == psutil.STATUS_STOPPED)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "retry"])
def test_it_ends_a_run_as_sigterm_does_and_may_be_repeated(project, command):
    process = start(project, HANGS, command)
    (folder,) = project.run_folders
    assert f"is stopped: attempt 1 was interrupted. To go on: sandrun resume {folder.name}" in stop(project)
    assert project.marks[1:] == ["last"] and not is_alive(int(project.marks[0]))
    assert project.events()[-1]["signal"] == "SIGTERM"
    project.finish(process).exits(-signal.SIGTERM)

    assert "is not running: attempt 1 was interrupted" in stop(project)
    project.edit("await never", "sleep 0.3")
    project.resume().exits(0)


@pytest.mark.parametrize("command", ["run", "retry"])
@pytest.mark.slow
def test_a_second_stop_leaves_finally_alone_unless_it_says_now(project, command):
    process = start(project, SLOW_TO_END, command)
    stops = [project.start("sandrun", "stop", "last") for _ in range(2)]
    assert all(b"waiting for run" in each.stderr.readline() for each in stops)
    assert project.marks[1:] == ["last"] and process.poll() is None
    assert "is stopped" in stop(project, "--now")
    assert [project.finish(each).code for each in (process, *stops)] == [-signal.SIGTERM, 0, 0]
    assert "done" not in project.marks


@pytest.mark.parametrize("flags", [[], ["--now"]])
@pytest.mark.slow
def test_it_reaches_an_attempt_whose_retry_was_killed(project, flags):
    harness = start(project, SLOW_TO_END, "retry")
    harness.kill()
    wait_for(lambda: "last" in project.marks)
    stopping = project.start("sandrun", "stop", "last", *flags)
    if not flags:
        assert b"waiting for run" in stopping.stderr.readline()
        project.flip("go")
    assert "is stopped: attempt 1 was interrupted" in project.finish(stopping).exits(0).err
    assert ("done" in project.marks) == (not flags)


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX, reason="only Linux wakes a suspended run")
def test_it_reaches_a_suspended_attempt_whose_retry_was_killed(project):
    harness = start(project, SLOW_TO_END, "retry")
    (runner,) = psutil.Process(harness.pid).children()
    runner.suspend()
    await_suspension(runner)
    harness.kill()
    wait_for(lambda: "last" in project.marks)
    runner.suspend()
    await_suspension(runner)
    assert "is stopped" in stop(project, "--now")


@pytest.mark.slow
def test_it_ends_retry_between_attempts(project):
    process = start(project, FAILS, "retry", "--backoff", "1h")
    wait_for(lambda: b"sandrun retry: waiting" in process.stderr.readline())
    assert "is stopped between attempts: attempt 1 failed" in stop(project)
    assert (project.finish(process).code, project.marks) == (-signal.SIGTERM, ["try"])


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["running", "handing over", "waiting"])
def test_it_ends_the_documented_shell_loop(project, moment):
    project.write("fix.yaml", "inputs: {issue: {}}\n" + (HANGS if moment == "running" else FAILS))
    held = "{ mark gap; await go; } && " * (moment == "handing over")
    loop = project.start("bash", "-c", LOOP.replace("sandrun wait last", f"{held}sandrun wait last --backoff 1h"))
    wait_for(lambda: len(project.marks) > bool(held))
    if moment == "waiting":
        wait_for(lambda: b"sandrun wait: waiting" in loop.stderr.readline())
    stopping = project.start("sandrun", "stop", "last")
    project.flip("go")
    assert "is stopped" in project.finish(stopping).exits(0).err
    assert project.finish(loop).code == 1
    assert [event["type"] for event in project.events()].count("attempt_started") == 1


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux wakes a suspended run")
@pytest.mark.parametrize(("command", "whom"), [("run", "top"), ("retry", "top"), ("retry", "runner")])
def test_it_ends_a_suspended_run(project, command, whom):
    project.write("flow.yaml", HANGS)
    process = project.start("sandrun", command, "flow.yaml", process_group=0)
    wait_for(lambda: project.marks)
    top = psutil.Process(process.pid)
    suspended = top if whom == "top" else top.children()[0]
    suspended.send_signal(signal.SIGTSTP if whom == "top" else signal.SIGSTOP)
    await_suspension(suspended)
    assert "is stopped" in stop(project)
    assert (project.finish(process).code, project.marks[1:]) == (-signal.SIGTERM, ["last"])


def test_it_ends_a_run_that_asks_on_a_terminal(project):
    project.write("flow.yaml", HANGS.replace("run: mark $$; await never", "ask: Ship it"))
    terminal = Terminal(project, "exec sandrun run flow.yaml")
    terminal.shows("reject>")
    assert "is stopped" in stop(project)
    terminal.ends(-signal.SIGTERM)
    assert project.marks == ["last"]


def test_a_copy_of_a_live_record_does_not_lead_to_the_run(project):
    process = start(project, HANGS)
    shutil.copytree(project.home, project.side / "copy")
    assert "is not running: attempt 1 crashed" in stop(project, env={"SANDRUN_HOME": str(project.side / "copy")})
    project.flip("never")
    project.finish(process).exits(0)


def test_last_names_the_other_runs_that_are_live_here(project):
    process = start(project, HANGS)
    (older,) = project.run_folders
    project.run("nodes: {quick: {value: 1}}").exits(0)
    assert f"attempt 1 succeeded.\nStill running in this directory: {older.name}" in stop(project)
    assert process.poll() is None


@pytest.fixture
def in_pid_namespace(project):
    unshare = ["unshare", *["--map-root-user"] * (os.geteuid() != 0), "--pid", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("`unshare --pid` does not work here")
    project.write("flow.yaml", HANGS)
    return lambda script: project.start(*unshare, "bash", "-c", script)


def test_a_process_that_got_the_runners_pid_is_not_signalled(project, in_pid_namespace):
    project.python_program(
        "stranger",
        """
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        open("ready", "w").close()
        while not os.path.exists("asked"):
            time.sleep(0.01)
        print(os.getpid(), len(signal.sigpending()))
        """,
    )
    script = """
        sandrun run flow.yaml & runner=$!
        await marks; kill -KILL $runner; wait $runner
        echo $((runner - 1)) > /proc/sys/kernel/ns_last_pid; stranger &
        until test -e ready; do sleep 0.01; done
        sandrun stop last; touch asked; wait; echo $runner 0
    """
    # The node must start nothing more, or that could take the pid.
    project.edit("await never", "exec sleep 1000")
    ran = project.finish(in_pid_namespace(script)).exits(0)
    strangers_pid_and_signals, expected = ran.out.splitlines()
    assert strangers_pid_and_signals == expected and "is not running: attempt 1 crashed" in ran.err


@pytest.mark.slow
def test_of_two_runs_with_one_pid_in_different_namespaces_only_the_named_one_is_stopped(project, in_pid_namespace):
    script = "sandrun run flow.yaml & echo $! >> $SIDE/pids; wait $!"
    first = in_pid_namespace(script)
    wait_for(lambda: project.marks)
    second = in_pid_namespace(script)
    wait_for(lambda: len(project.marks) == 2)
    assert len(set(whole_lines(project.side / "pids"))) == 1
    assert "is stopped" in stop(project)
    project.flip("never")
    assert [project.finish(each).code for each in (first, second)] == [0, 128 + signal.SIGTERM]

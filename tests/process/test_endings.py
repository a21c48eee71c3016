"""Nothing outlives its node, however the node or the runner ends."""

import os
import pty
import signal
import sys

import psutil
import pytest

from tests.support.agents import fake_claude, one_agent
from tests.support.project import is_alive, wait_for
from tests.support.server import reply

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")

# A plain child, one in a session of its own, and a daemon with no parent, no environment and no ear for TERM.
BREED = """
sleep 1000 & echo $! >> "$SIDE/pids"
setsid sleep 1000 & echo $! >> "$SIDE/pids"
(setsid env -i bash -c "trap '' TERM; echo \\$\\$ >> $SIDE/pids; exec /bin/sleep 1000" >/dev/null 2>&1 &)
until [ "$(wc -l < "$SIDE/pids")" -ge 3 ]; do sleep 0.01; done
touch "$SIDE/bred"
"""
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


@pytest.fixture(autouse=True)
def breeder(project):
    project.program("breed", BREED)


def survivors(project):
    pids = [int(pid) for pid in (project.side / "pids").read_text().split()]
    assert len(pids) == 3
    return list(filter(is_alive, pids))


def await_brood(project):
    wait_for((project.side / "bred").exists)


@pytest.mark.slow
def test_after_success_they_are_gone_before_the_next_node_starts(project):
    check = 'for pid in $(cat "$SIDE/pids"); do test ! -e /proc/$pid; done'
    project.run({"nodes": {"a": {"run": "breed", "timeout": 2.9}, "b": {"run": check}}}).exits(0)
    assert survivors(project) == []


@pytest.mark.parametrize(
    ("script", "keys", "flags", "error"),
    [
        ("hang()", {"idle_timeout": 4}, [], "IdleTimeoutError"),
        ("hang()", {"timeout": 4}, [], "NodeTimeoutError"),
        ("hang()", {}, ["--timeout", "4"], "RunTimeoutError"),
        ("retry(500); hang()", {"stall_timeout": 0}, [], "AgentError"),
        ("answer('Done.'); hang()", {"completion_timeout": 0}, [], None),
    ],
)
@pytest.mark.slow
def test_after_each_clock(project, script, keys, flags, error):
    fake_claude(project, f"os.system('breed'); {script}")
    ran = project.run(one_agent(**keys), *flags).exits(1 if error else 0)
    assert (ran.error or {}).get("type") == error
    assert survivors(project) == []


@pytest.mark.slow
def test_after_a_siblings_failure(project):
    nodes = {"a": {"run": "breed; sleep 1000"}, "b": {"needs": [], "run": "await bred; false"}}
    assert project.run({"nodes": nodes}).exits(1).statuses == {"a": "cancelled", "b": "failed"}
    assert survivors(project) == []


@pytest.mark.parametrize("number", SIGNALS)
@pytest.mark.slow
def test_on_a_signal_the_runner_cleans_up_records_and_dies_of_it(project, number):
    cleanup = {"tidy": {"run": ["mark", "{{ run.error.type }}"]}}
    runner = project.start_run(
        {"nodes": {"a": {"run": "breed; sleep 1000", "on_error": "continue"}}, "finally": cleanup}
    )
    await_brood(project)
    runner.send_signal(number)
    ran = project.finish(runner).exits(-number)
    assert survivors(project) == []
    assert (ran.json["status"], ran.statuses) == ("interrupted", {"a": "cancelled", "tidy": "succeeded"})
    assert project.marks == ["Interrupted"]
    assert project.events()[-1]["signal"] == number.name


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
@pytest.mark.slow
def test_after_sigkill_of_the_runner_or_its_group(project, kill):
    runner = project.start_run({"nodes": {"a": {"run": "breed; sleep 1000"}}}, start_new_session=True)
    await_brood(project)
    everything = [process.pid for process in psutil.Process(runner.pid).children(recursive=True)]
    kill(runner.pid, signal.SIGKILL)
    wait_for(lambda: not survivors(project) and not any(map(is_alive, everything)))


def test_after_a_node_kills_its_own_keeper(project):
    ran = project.run({"nodes": {"a": {"run": "breed; kill -KILL $PPID; sleep 1000"}}}).exits(1)
    assert "was lost" in ran.error["message"]
    assert survivors(project) == []


def guardian_and_keepers(runner):
    (guardian,) = psutil.Process(runner.pid).children()
    return [guardian, *guardian.children()]


def kill_at_once(processes):
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            process.send_signal(number)
    wait_for(lambda: not any(is_alive(process.pid) for process in processes))


def test_a_run_survives_its_guardian(project):
    nodes = {"a": {"run": "mark a; await go"}, "b": {"for_each": "range(8)", "run": "sleep 0.1"}}
    runner = project.start_run({"nodes": nodes, "finally": {"tidy": {"run": "mark tidied"}}})
    wait_for(lambda: project.marks)
    kill_at_once(guardian_and_keepers(runner)[:1])
    project.flip("go")
    project.finish(runner).exits(0)
    assert project.marks == ["a", "tidied"]


ALL_GONE = 'for pid in $(cat "$SIDE/pids"); do ! grep -qs "^State:.[^Z]" /proc/$pid/status || exit 1; done; mark alone'


@pytest.mark.slow
def test_with_guardian_and_keepers_killed_the_loss_is_named_and_finally_runs_alone(project):
    runner = project.start_run({"nodes": {"a": {"run": "breed; sleep 1000"}}, "finally": {"tidy": {"run": ALL_GONE}}})
    await_brood(project)
    kill_at_once(guardian_and_keepers(runner))
    assert "keeper process, which watched it, was killed" in project.finish(runner).exits(1).error["message"]
    assert project.marks == ["alone"]


@pytest.mark.slow
def test_a_resume_ends_what_outlived_runner_guardian_and_keepers_and_nothing_else(project):
    script = f"if switch go; then {ALL_GONE}; else breed; sleep 1000; fi"
    runner = project.start_run({"nodes": {"a": {"run": script}}})
    await_brood(project)
    project.write("other.yaml", {"nodes": {"a": {"run": "touch $SIDE/other; await end"}}})
    other = project.start("sandrun", "run", "other.yaml", env={"SANDRUN_HOME": str(project.root / "other")})
    wait_for((project.side / "other").exists)
    kill_at_once([psutil.Process(runner.pid), *guardian_and_keepers(runner)])
    assert len(survivors(project)) == 3
    project.flip("go")
    project.resume().exits(0)
    project.flip("end")
    project.finish(other).exits(0)
    assert project.marks == ["alone"]


def test_a_resume_is_refused_beside_a_process_that_only_seems_to_be_the_runs(project):
    runner = project.start_run({"nodes": {"a": {"run": "switch go || { mark $SANDRUN_ARTIFACTS; sleep 1000; }"}}})
    (artifacts,) = wait_for(lambda: project.marks)
    runner.kill()
    runner.wait()
    unmarked = project.start("sleep", "1000", env={"SANDRUN_ARTIFACTS": artifacts})
    project.flip("go")
    assert f"still running: {unmarked.pid};" in project.resume().exits(2).err
    assert unmarked.poll() is None
    unmarked.kill()
    unmarked.wait()
    project.resume().exits(0)


def test_term_comes_first_and_a_second_signal_skips_the_grace_and_finally(project):
    stubborn = "trap 'touch $SIDE/termed' TERM; breed; while true; do sleep 0.02 || true; done"
    runner = project.start_run({"nodes": {"a": {"run": stubborn}}, "finally": {"tidy": {"run": "mark tidy"}}})
    await_brood(project)
    runner.send_signal(signal.SIGINT)
    wait_for((project.side / "termed").exists)
    runner.send_signal(signal.SIGINT)
    project.finish(runner).exits(-signal.SIGINT)
    assert (survivors(project), project.marks) == ([], [])


def test_a_second_signal_ends_a_running_finally(project):
    runner = project.start_run(
        {"nodes": {"a": {"run": "mark a; sleep 1000"}}, "finally": {"b": {"run": "breed; sleep 1000"}}}
    )
    wait_for(lambda: project.marks)
    runner.send_signal(signal.SIGTERM)
    await_brood(project)
    runner.send_signal(signal.SIGTERM)
    assert project.finish(runner).exits(-signal.SIGTERM).statuses == {"a": "cancelled", "b": "cancelled"}
    assert survivors(project) == []


@pytest.mark.slow
def test_only_the_nodes_own_processes_are_signalled(project):
    bystander = project.start("sleep", "1000")
    nodes = {
        "a": {"run": "breed; mark a"},
        "b": {"needs": [], "run": "await go; mark b"},
        "c": {"needs": ["a"], "run": "touch $SIDE/go"},
    }
    project.run({"nodes": nodes}).exits(0)
    assert project.marks == ["a", "b"]
    assert bystander.poll() is None


def test_ctrl_c_leaves_a_bash_retry_loop(project):
    project.write("flow.yaml", {"nodes": {"a": {"run": "mark attempt; sleep 1000"}}})
    as_in_a_terminal = "import os, signal, sys; signal.signal(2, signal.SIG_DFL); os.execvp('bash', sys.argv[1:])"
    loop = "for try in 1 2; do sandrun run flow.yaml --timeout 30; done; mark 'went on'"
    shell = project.start(sys.executable, "-c", as_in_a_terminal, "bash", "-c", loop, start_new_session=True)
    wait_for(lambda: project.marks)
    os.killpg(shell.pid, signal.SIGINT)
    project.finish(shell).exits(-signal.SIGINT)
    assert project.marks == ["attempt"]


def test_a_hangup_that_takes_the_terminal_with_it_still_ends_by_that_signal(project):
    screen, terminal = pty.openpty()
    runner = project.start_run({"nodes": {"a": {"run": "mark a; sleep 1000"}}}, stdout=terminal, stderr=terminal)
    wait_for(lambda: project.marks)
    os.close(screen)
    os.close(terminal)
    runner.send_signal(signal.SIGHUP)
    project.finish(runner).exits(-signal.SIGHUP)
    assert project.events()[-1]["status"] == "interrupted"


def test_under_nohup_a_hangup_changes_nothing(project):
    project.write("flow.yaml", {"nodes": {"a": {"run": "mark a; await go"}}})
    runner = project.start("nohup", "sandrun", "run", "flow.yaml")
    wait_for(lambda: project.marks)
    runner.send_signal(signal.SIGHUP)
    project.flip("go")
    project.finish(runner).exits(0)


def test_a_command_inherits_nothing_of_the_one_before_it_on_its_keeper(project):
    project.write("sub/only-here", "#!/bin/sh\necho $PPID").chmod(0o755)
    look = "echo $PPID; pwd; echo ${ONLY_FIRST-}; command -v only-here; ls /proc/self/fd; yes | head -1; echo $?"
    nodes = {
        "first": {"run": ["only-here"], "cwd": "sub", "env": {"PATH": ".", "ONLY_FIRST": "1"}},
        "gone": {"run": ["only-here"], "on_error": "continue"},
        "second": {"run": f"set +e; {look}"},
    }
    ran = project.run({"nodes": nodes}).exits(0)
    assert "not on PATH" in ran.nodes["gone"]["error"]["message"]
    assert ran.output.split() == [ran.nodes["first"]["output"], str(project.dir), "0", "1", "2", "3", "y", "141"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_an_idle_keeper_harms_no_later_command(project, server, number):
    def signal_the_keeper(request):
        os.kill(keeper := int(project.marks[0]), number)
        wait_for(lambda: number == signal.SIGTERM or not psutil.pid_exists(keeper))
        reply(200)(request)

    server.routes["/"] = signal_the_keeper
    nodes = {"a": {"run": "mark $PPID"}, "b": {"http": server.url}, "c": {"run": "sleep 0.1; echo fine"}}
    assert project.run({"nodes": nodes}).exits(0).output == "fine"


@pytest.mark.slow
def test_clean_ends_a_survivor_before_it_looks_at_its_worktree(repo):
    runner = repo.start_run({"nodes": {"a": {"worktree": True, "run": "breed; sleep 1000"}}})
    await_brood(repo)
    kill_at_once([psutil.Process(runner.pid), *guardian_and_keepers(runner)])
    repo.sandrun("clean").exits(0)
    assert survivors(repo) == []

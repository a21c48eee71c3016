import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.agents import calls, fake_claude, one_agent
from tests.support.project import is_alive, wait_for
from tests.support.server import reply


def retry(project, workflow, *flags):
    project.write("flow.yaml", workflow)
    return project.sandrun("retry", "flow.yaml", *flags)


@pytest.mark.slow
def test_it_resumes_its_own_run_until_that_succeeds_and_prints_the_output_once(project):
    fake_claude(project, "answer(prompt) if call_number == 3 else fail('busy', 529)")
    workflow = {
        "inputs": {"text": {}, "key": {"secret": True}},
        "nodes": {
            "once": {"run": "mark once"},
            **one_agent(prompt="{{ inputs.text }} {{ inputs.key | length }}")["nodes"],
        },
    }
    project.write("flow.yaml", workflow)
    flags = "--backoff 10ms --idle-timeout none -i key=abc -i text=@<(printf -- -piped)"
    ran = project.shell(f"sandrun retry flow.yaml {flags}").exits(0)
    assert (ran.out, project.marks, len(project.run_folders)) == ("-piped 3\n", ["once"], 1)


@pytest.mark.slow
def test_it_stops_at_its_cap_and_exits_as_its_last_attempt_did(project):
    flags = ["--max-retries", "3", "--backoff", "100ms", "--max-backoff", "200ms", "--json"]
    ran = retry(project, {"nodes": {"a": {"run": "mark a; false"}}}, *flags).exits(1)
    assert (ran.json["attempt"], project.marks) == (4, ["a"] * 4)
    first, second, third = map(int, re.findall(r"waiting (\d+)ms", ran.err))
    assert 50 <= first <= 100 <= second <= 200 and 100 <= third <= 200


@pytest.mark.slow
def test_it_honours_retry_after(project, server):
    server.routes["/"] = lambda handler: (reply(429, Retry_After="1") if len(server.requests) == 1 else reply(500))(
        handler
    )
    retry(project, {"nodes": {"a": {"http": server.url}}}, "--backoff", "0", "--max-retries", "0").exits(1)
    ended, started = [event["time"] for event in project.events() if event["type"].startswith("attempt_")][1:3]
    assert started - ended >= 1


def test_one_attempt_only_on_a_401(project):
    fake_claude(project, "retry(401); retry(401); hang()")
    assert "trying again cannot help" in retry(project, one_agent(), "--backoff", "0").exits(1).err
    assert len(calls(project)) == 1


def test_one_attempt_only_on_an_invalid_file(project):
    ran = retry(project, "nodes: {a: {rnu: b}}", "--json").exits(2)
    assert (ran.json["status"], ran.err.count("did you mean `run`?")) == ("refused", 1)


@pytest.mark.slow
def test_it_takes_up_an_earlier_run_only_with_resume(project):
    workflow = {"nodes": {"a": {"run": "false"}}}
    attempts = [
        retry(project, workflow, "--max-retries", "0", "--json", *flags).json["attempt"]
        for flags in ([], [], ["--resume"])
    ]
    assert attempts == [1, 1, 2]


def test_its_last_attempt_applies_after(project):
    workflow = {"nodes": {"a": {"run": "mark a; false", "on_error": {"after": 9, "fallback": "degraded"}}}}
    assert retry(project, workflow, "--max-retries", "1", "--backoff", "0").exits(0).out == "degraded\n"
    assert project.marks == ["a", "a"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_nothing_running_and_clean_up_still_runs(project, number):
    workflow = {
        "nodes": {"a": {"run": "setsid sleep 1000 & mark a; sleep 1000"}},
        "finally": {"b": {"run": "mark tidied"}},
    }
    project.write("flow.yaml", workflow)
    harness = project.start("sandrun", "retry", "flow.yaml", "--backoff", "0", start_new_session=True)
    wait_for(lambda: project.marks)
    tree = [process.pid for process in psutil.Process(harness.pid).children(recursive=True)]
    os.killpg(harness.pid, number)
    project.finish(harness).exits(-number)
    wait_for(lambda: not any(map(is_alive, tree)))
    assert (project.marks, project.events()[-1]["status"]) == (["a", "tidied"], "interrupted")


def test_an_attempt_starts_no_node_if_it_was_killed_while_that_got_ready(project):
    os.mkfifo(file := project.dir / "flow.yaml")
    harness = project.start("sandrun", "retry", "flow.yaml")
    with file.open("w") as being_read:
        harness.kill()
        harness.wait()
        being_read.write("nodes: {a: {run: mark a}}\nfinally: {b: {run: mark b}}")
    project.finish(harness)  # Its stderr ends with the attempt.
    assert (project.marks, project.run_folders) == ([], [])


def test_the_wait_goes_by_the_max_attempts_that_the_runs_inputs_give(project):
    inputs = {"most": {"type": "integer", "default": 1}}
    project.run(
        {"inputs": inputs, "max_attempts": "{{ inputs.most }}", "nodes": {"a": {"run": "false"}}}, "-i", "most=2"
    )
    project.sandrun("wait", "last", "--backoff", "0").exits(0)
    project.resume().exits(1)
    assert "max_attempts of 2" in project.sandrun("wait", "last", "--backoff", "0").exits(1).err


@pytest.mark.slow
def test_it_learns_how_each_attempt_ended_although_its_parent_ignores_sigchld(project):
    project.write("flow.yaml", {"nodes": {"a": {"run": "mark a; false"}}})
    flags = ("--backoff", "0", "--max-retries", "1")
    project.sandrun(
        "retry", "flow.yaml", *flags, preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    ).exits(1)
    assert project.marks == ["a", "a"]


def test_events_on_stdout_are_refused_as_they_would_hide_the_result(project):
    assert "/dev/stderr" in retry(project, {"nodes": {"a": {"run": "mark a"}}}, "--events", "/dev/stdout").exits(2).err
    assert project.marks == []


def test_ctrl_c_during_the_wait_ends_it(project):
    project.write("flow.yaml", {"nodes": {"a": {"run": "mark a; false"}}})
    harness = project.start("sandrun", "retry", "flow.yaml", "--backoff", "1h")
    next(line for line in harness.stderr if b"waiting" in line)
    harness.send_signal(signal.SIGINT)
    project.finish(harness).exits(-signal.SIGINT)
    assert project.marks == ["a"]


def test_clean_leaves_a_run_alone_between_two_attempts(repo):
    repo.write("flow.yaml", {"nodes": {"a": {"worktree": {}, "run": "false"}}})
    harness = repo.start("sandrun", "retry", "flow.yaml", "--backoff", "1h")
    next(line for line in harness.stderr if b"waiting" in line)
    assert repo.sandrun("clean", "--keep", "0").exits(0).out == "Removed 0 runs; kept 1 still running.\n"
    assert repo.run_folders


@pytest.mark.parametrize("output", ["é\n\n", "", None, {"é": ["##[x]", 1.0]}, "{{ ['é'] * 50000 }}"])
def test_it_prints_what_run_prints(project, output):
    printed = retry(project, {"nodes": {"a": {"value": output}}}).exits(0).out
    assert printed == project.sandrun("run", "flow.yaml").exits(0).out


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.slow
def test_it_holds_no_large_output_in_memory(project, flags):
    size = 150_000_000
    project.write("flow.yaml", {"nodes": {"a": {"run": f"head -c {size} /dev/zero | tr '\\0' x"}}})
    harness = project.start("sandrun", "retry", "flow.yaml", *flags)
    printed = len(harness.stdout.read(1))
    assert psutil.Process(harness.pid).memory_info().rss < 100 * 2**20
    while chunk := harness.stdout.read(2**20):
        printed += len(chunk)
    assert harness.wait() == 0 and size < printed < size + 2000


@pytest.mark.slow
def test_it_holds_no_outputs_of_items_in_memory(project):
    item = {"for_each": list(range(10)), "run": "head -c 10000000 /dev/zero | tr '\\0' x"}
    project.write("flow.yaml", {"nodes": {"a": item}, "output": "done"})
    harness = project.start("sandrun", "retry", "flow.yaml", "--json")
    harness.stdout.read(1)
    status = Path(f"/proc/{harness.pid}/status")
    peak = int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) * 1024 if status.exists() else None
    assert (peak or psutil.Process(harness.pid).memory_info().rss) < 100 * 2**20
    assert len(harness.stdout.read()) > 100_000_000 and harness.wait() == 0

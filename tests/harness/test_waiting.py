"""Outlasting a limit: `sandrun wait`, and what `sandrun retry` shares with it."""

import re
import signal

import pytest

from sandrun.cli.retry import make_policy
from sandrun.errors import ErrorInfo
from sandrun.events import AttemptFinished, AttemptStarted, RunCreated
from sandrun.harness.policy import GiveUp, Policy, Retries, RunProgress, clock_time
from sandrun.records.side_files import record_wait, seconds_waited
from sandrun.records.state import MOST_UNCOUNTED_ATTEMPTS, RunState
from sandrun.records.store import RunFolder
from tests.support.project import wait_for
from tests.support.server import reply
from tests.support.terminal import Terminal

NOW = 1_800_000_000
LOOP = "until sandrun run flow.yaml --resume; do [ $? = 1 ] && sandrun wait last {} || exit 1; done"


def limited(seconds):
    return ErrorInfo("HttpError", "429", kind="rate_limit", retryable=True, retry_at=NOW + seconds)


def at_a_limit(seconds, **more):
    return RunProgress(1, limited(seconds), is_counted=False, **more)


def answers(server, *routes):
    """One for each request; the last repeats."""
    server.routes["/"] = lambda handler: routes[min(len(server.requests), len(routes)) - 1](handler)


def test_waits_double_with_jitter_up_to_the_cap():
    policy = Policy(backoff=1, max_backoff=10)
    for number, ceiling in [(1, 1), (2, 2), (3, 4), (4, 8), (5, 10), (5000, 10)]:
        waits = {policy.decide(RunProgress(1, None), number, NOW).seconds for _ in range(50)}
        assert len(waits) > 1
        assert all(ceiling / 2 <= wait <= ceiling for wait in waits)


@pytest.mark.parametrize(
    ("backoff", "reset", "stalled", "seconds"), [(1, 600, 1, 600), (8, 2, 1, 8), (2, 1, 3, 8), (0, 0.01, 9, 1)]
)
def test_the_wait_at_a_limit_lasts_to_the_reset_and_at_least_the_backoff(backoff, reset, stalled, seconds):
    assert Policy(backoff, 10).decide(at_a_limit(reset, stalled_attempts=stalled), 7, NOW).seconds == seconds


def test_max_wait_counts_the_earlier_waits_and_names_the_reset():
    policy = Policy(1, 300, max_wait=3600)
    assert policy.decide(at_a_limit(3000, waited=600), 1, NOW).seconds == 3000
    assert clock_time(NOW + 3000, NOW) in policy.decide(at_a_limit(3000, waited=601), 1, NOW).reason
    assert isinstance(policy.decide(RunProgress(1, None, waited=3600), 1, NOW), GiveUp)


def outage(kind="server", stalled=1, waited=0, **facts):
    error = ErrorInfo("AgentError", "It is down.", kind=kind, retryable=True, **facts)
    return RunProgress(1, error, stalled_attempts=stalled, waited=waited)


def retries_made(failures, max_retries=None):
    """For each retry that these failures get, whether it is given `--last-attempt`."""
    retries, made = Retries(max_retries), []
    for standing in failures:
        retries.count(standing)
        if retries.are_exceeded:
            break
        made.append(retries.is_last)
    return made


@pytest.mark.parametrize(
    "facts",
    [{"kind": "server"}, {"kind": "network"}, {"kind": "rate_limit"}, {"kind": "rate_limit", "retry_at": NOW - 1}],
)
def test_by_default_an_outage_with_no_known_end_is_outlasted_for_five_to_ten_minutes(facts):
    policy = make_policy(None, None, None, quiet=False)
    failures = [outage(stalled=number, **facts) for number in range(1, 20)]
    assert retries_made(failures) == [False] * 4 + [True]
    waits = [policy.decide(failures[retry - 1], retry, NOW).seconds for retry in range(1, 6)]
    assert 10 <= waits[0] <= 20 and 300 <= sum(waits) <= 600


def test_each_outage_has_its_own_retries_unless_a_number_is_given():
    flaky = RunProgress(1, None, stalled_attempts=2)
    one_outage = [outage(stalled=number) for number in range(1, 5)]
    night = [flaky, flaky, *one_outage, *one_outage, flaky, *one_outage, flaky]
    assert retries_made(night) == [False] * 10 + [True] * 5
    assert retries_made(night, max_retries=3) == [False, False, True]


def test_an_outage_after_progress_starts_from_the_first_wait_and_gets_the_rest_of_max_wait():
    policy = Policy(1, 300, max_wait=100)
    assert policy.decide(outage(stalled=1), 8, NOW).seconds <= 20
    assert policy.decide(outage(stalled=5, waited=70.1), 5, NOW).seconds == pytest.approx(29.9)
    assert isinstance(policy.decide(outage(stalled=6, waited=99.99), 6, NOW), GiveUp)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["retry flow.yaml", "run flow.yaml; exec sandrun wait last"])
def test_both_loops_take_a_long_first_wait_in_an_outage(project, server, command):
    answers(server, reply(429))
    project.write("flow.yaml", {"nodes": {"a": {"http": server.url}}})
    loop = project.start("bash", "-c", f"sandrun {command}")
    said = next(line for line in loop.stderr if b": waiting" in line)
    loop.terminate()
    assert 10 <= float(re.search(rb"waiting ([\d.]+)s before", said)[1]) <= 20


@pytest.mark.slow
def test_an_outage_leaves_the_retries_for_other_failures_and_ends_in_the_fallback(project, server):
    answers(server, reply(503))
    nodes = {
        "flaky": {"run": "mark try; test $(wc -l < $SIDE/marks) = 3"},
        "down": {"http": server.url, "on_error": {"after": 9, "fallback": "degraded"}},
    }
    project.write("flow.yaml", {"nodes": nodes})
    ran = project.sandrun("retry", "flow.yaml", "--backoff", "0").exits(0)
    assert (ran.out, len(server.requests)) == ("degraded\n", 6)
    assert "retry 2 of 3\n" in ran.err and "retry 5 of 5 in an outage" in ran.err


def test_an_explicit_backoff_is_not_cut_in_silence(capfd):
    assert make_policy(600, None, None, quiet=False).decide(at_a_limit(1), 1, NOW).seconds == 600
    make_policy(None, 0.5, None, quiet=False)
    assert capfd.readouterr().err == ""
    make_policy(1, 0.5, None, quiet=False)
    assert "--backoff 1s is cut" in capfd.readouterr().err


def test_only_so_many_attempts_go_uncounted_and_only_before_their_reset():
    state = RunState(RunCreated(run_id="r", workflow="w", file="f", directory="d", inputs_digest="i"))

    def attempt(reset):
        state.apply(
            AttemptStarted(attempt=1, version="", inputs={}, secret_inputs=[], agent=None, model=None, nodes={})
        )
        state.apply(AttemptFinished(time=NOW, status="failed", seconds=0, error=limited(reset)))

    attempt(-1)
    assert (state.counted_attempts, state.counts_last_attempt) == (1, True)
    for _ in range(MOST_UNCOUNTED_ATTEMPTS):
        attempt(1)
    assert (state.counted_attempts, state.counts_last_attempt) == (1, False)
    attempt(1)
    assert (state.counted_attempts, state.counts_last_attempt) == (2, True)


def test_waits_add_up_but_not_where_they_overlap_or_are_torn(tmp_path):
    folder = RunFolder(tmp_path)
    (tmp_path / "waits").write_text("\n17")
    for began, seconds in [(100, 10), (105, 10), (106, 1), (200, 5)]:
        record_wait(folder.path, began, seconds)
    assert seconds_waited(folder.path) == 20


@pytest.mark.parametrize("loop", ["sandrun retry flow.yaml --backoff 0 --max-retries 1", LOOP.format("--backoff 0")])
@pytest.mark.slow
def test_an_attempt_at_a_limit_uses_no_retry_and_does_not_bring_on_the_fallback(project, server, loop):
    answers(server, *[reply(403, Retry_After="2")] * 2, reply(500), reply(200, "through"))
    node = {"http": server.url, "on_error": {"after": 9, "fallback": "degraded"}}
    project.write("flow.yaml", {"max_attempts": 2, "nodes": {"a": node}})
    ran = project.shell(loop).exits(0)
    assert (ran.out, len(server.requests)) == ("through\n", 4)
    events = [event for event in project.events() if event["type"].startswith("attempt_")]
    assert events[2]["time"] >= events[1]["error"]["retry_at"]


@pytest.mark.parametrize("loop", ["sandrun retry flow.yaml {}", LOOP])
@pytest.mark.slow
def test_a_limit_that_never_lifts_ends_the_loop_at_max_wait_even_with_no_backoff(project, server, loop):
    answers(server, reply(429, Retry_After="1"))
    project.write("flow.yaml", {"nodes": {"a": {"http": server.url}}})
    ran = project.shell(loop.format("--backoff 0 --max-wait 2.5s")).exits(1)
    assert "on top of 2s so far would pass the --max-wait of 2.5s" in ran.err and len(server.requests) == 3


@pytest.mark.slow
def test_wait_says_why_no_attempt_can_help(project, server):
    def reason(node, route=None, **keys):
        server.routes["/"] = route
        project.run({"nodes": {"a": node}, **keys})
        return project.sandrun("wait", "last", "-q").exits(1).err

    assert "has succeeded" in reason({"value": 1})
    assert "cannot help with this HttpError (auth)" in reason({"http": server.url}, reply(401))
    assert "the limit lifts at" in reason({"http": server.url}, reply(429, Retry_After="30000"))
    post = {"http": {"url": server.url, "method": "POST"}}
    assert "not idempotent" in reason(post, reply(429, Retry_After="3000"))
    assert "max_attempts of 1" in reason({"fail": "no"}, max_attempts=1)
    project.sandrun("wait", "last", "--force", "--backoff", "0").exits(0)


def test_wait_does_not_wait_on_a_live_run_but_does_after_its_crash(project):
    runner = project.start_run({"nodes": {"a": {"run": "mark a; await never"}}})
    wait_for(lambda: project.marks)
    assert "still running" in project.sandrun("wait", "last").exits(1).err
    runner.kill()
    runner.wait()
    assert "before attempt 2" in project.sandrun("wait", "last", "--backoff", "10ms").exits(0).err


def test_wait_finds_a_run_by_its_file_and_inputs_and_last_is_the_one_last_at_work(project):
    workflow = {"inputs": {"n": {}}, "nodes": {"a": {"run": ["test", "{{ inputs.n }}", "=", "2"]}}}
    failed = project.run(workflow, "-i", "n=1").exits(1).json["run_id"]
    project.run(workflow, "-i", "n=2").exits(0)
    assert failed in project.sandrun("wait", "flow.yaml", "-i", "n=1", "--backoff", "0").exits(0).err
    assert "there is no run of flow.yaml" in project.sandrun("wait", "flow.yaml", "-i", "n=3").exits(2).err
    project.run(workflow, "-i", "n=1", "--resume").exits(1)
    assert failed in project.sandrun("wait", "last", "--backoff", "0").exits(0).err


@pytest.mark.slow
def test_the_countdown_stays_on_one_line_and_ctrl_c_ends_the_loop(project, server):
    answers(server, reply(429, Retry_After="50"))
    project.write("flow.yaml", {"nodes": {"a": {"http": server.url}}})
    terminal = Terminal(project, LOOP.format(""))
    terminal.shows("s left before attempt 2")
    wait_for(lambda: terminal.shows() and len(set(re.findall(rb"(\d+)s left", terminal.printed))) > 1)
    assert terminal.text.count("s left") == 1
    terminal.type(b"\x03")
    assert "s left" not in terminal.ends(-signal.SIGINT) and len(server.requests) == 1
    assert 0 < seconds_waited(project.run_folders[0]) < 50


@pytest.mark.slow
def test_a_log_gets_plain_lines_and_a_machine_that_slept_past_the_reset_goes_on(project):
    """The wall clock jumps while the timers stand still, as they do when a lid is closed."""
    script = """
        import itertools, time
        from sandrun.harness.loop import Sleeper
        from sandrun.harness.policy import Pause
        time.time = itertools.chain([0, 0, 600], itertools.repeat(90_000)).__next__
        print(Sleeper("wait", quiet=False, plain=False).sleep(Pause(3600), "more"))
    """
    ran = project.command("python", project.write("slept.py", script)).exits(0)
    assert ran.err.splitlines() == ["sandrun wait: waiting 1h before more", "sandrun wait: 50m left before more"]
    assert ran.out == "3600\n"


def test_retry_says_first_that_max_attempts_will_stop_it_and_does_not_wait_to_be_refused(project):
    project.write("flow.yaml", {"max_attempts": 1, "nodes": {"a": {"run": "false"}}})
    err = project.sandrun("retry", "flow.yaml", "--backoff", "1h").exits(2).err
    assert err.index("max_attempts of 1 leaves this run 1 attempt") < err.index("CommandError") and "waiting" not in err

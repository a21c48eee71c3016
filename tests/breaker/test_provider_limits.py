import os
import time
from itertools import accumulate

import pytest

from sandrun.breaker.tickets import WINDOW_SECONDS, Ticket
from sandrun.workflow.options import ProviderLimits
from tests.support.agents import calls, fake_claude, one_agent
from tests.support.project import is_alive, wait_for

ONE_AT_A_TIME = {"limits": {"claude": {"max_parallel": 1}}}


def tickets(home, count, **limits):
    return [Ticket(home, "claude", ProviderLimits(**limits), "run") for _ in range(count)]


def test_places_go_to_those_who_came_first(tmp_path):
    first, second, third, late = tickets(tmp_path, 4, max_parallel=1)
    assert [each.obstacle(True) for each in (first, second, third)] == [None, *["max_parallel is 1"] * 2]
    for holder, following in ((first, second), (second, third)):
        holder.release()
        assert late.obstacle(True) == "other calls have waited longer"
        assert following.obstacle(True) is None
    third.release()
    assert late.obstacle(True) is None
    late.release()


def test_a_suspended_waiter_is_passed_over(tmp_path):
    first, asleep, awake = tickets(tmp_path, 3, max_parallel=1)
    assert first.obstacle(True) is None and asleep.obstacle(True)
    os.utime(next(tmp_path.rglob("wait.*")), (0, time.time() - 60))
    first.release()
    assert awake.obstacle(True) is None
    asleep.release(), awake.release()


def test_per_minute_outlasts_damage_and_a_clock_that_is_set_back(tmp_path, monkeypatch):
    def starts_at(now):
        monkeypatch.setattr(time, "time", lambda: now)
        (ticket,) = tickets(tmp_path, 1, per_minute=2)
        obstacle = ticket.obstacle(True)
        ticket.release()
        return obstacle is None

    assert [starts_at(2e9 + each) for each in (0, 30, 59, WINDOW_SECONDS, 80)] == [True, True, False, True, False]
    assert [starts_at(1e9 + each) for each in (0, WINDOW_SECONDS)] == [False, True]
    next(tmp_path.rglob("starts")).write_text("[1e9, ")
    assert [starts_at(1e9 + 70) for _ in range(3)] == [True, True, False]


def test_validate_refuses_an_unknown_provider_and_an_empty_limit(project):
    project.write("flow.yaml", {"limits": {"cluade": {"per_minute": 1}}, **one_agent()})
    assert "there is no provider `cluade`" in project.sandrun("validate", "flow.yaml").exits(2).err
    project.write("flow.yaml", {"limits": {"claude": {}}, **one_agent()})
    assert "`per_minute` or both" in project.sandrun("validate", "flow.yaml").exits(2).err


@pytest.mark.slow
def test_runs_at_once_never_pass_the_limit(project):
    fake_claude(project, "os.system('mark 1'); time.sleep(0.1); os.system('mark -1'); answer('Done.')")
    workflow = one_agent(for_each="range(4)", permissions="read-only")
    project.write("flow.yaml", {"limits": {"claude": {"max_parallel": 2}}, **workflow})
    for runner in [project.start("sandrun", "run", "flow.yaml") for _ in range(3)]:
        project.finish(runner).exits(0)
    assert len(calls(project)) == 12 and max(accumulate(map(int, project.marks))) <= 2


def has_waited(project):
    return any(event.get("kind") == "waiting" for folder in project.run_folders for event in project.events(folder))


@pytest.mark.slow
def test_a_wait_holds_no_slot_counts_on_no_clock_and_ends_with_a_killed_run(project):
    fake_claude(project, "os.system(f'mark {os.getpid()}'); hang() if call_number == 1 else answer('Done.')")
    holder = project.start_run({**ONE_AT_A_TIME, **one_agent()})
    (pid,) = wait_for(lambda: project.marks)
    nodes = {"group": {"timeout": "3s", **one_agent()}, "other": {"needs": [], "run": "mark other"}}
    waiter = project.start_run({**ONE_AT_A_TIME, "max_parallel": 1, "nodes": nodes}, "--heartbeat", "4s")
    wait_for(lambda: has_waited(project) and "other" in project.marks)
    beat = next(line for line in waiter.stderr if b"[ask] running for" in line)
    assert b"waiting for its turn under `limits.claude`: max_parallel is 1" in beat
    holder.kill()
    assert "its turn came after" in project.finish(waiter).exits(0).err
    assert not is_alive(int(pid))


def test_a_waiting_call_meets_the_breaker_that_opens_meanwhile(project):
    fake_claude(project, "fail('Overloaded', 529)")
    workflow = {**ONE_AT_A_TIME, "max_parallel": 8, **one_agent(for_each="range(8)", permissions="read-only")}
    project.run(workflow, "--keep-going").exits(1)
    assert len(calls(project)) == 5

"""A record survives a killed runner, a torn line and a full disk."""

import json
import random
import time
from collections import Counter

import pytest

from tests.support.project import wait_for
from tests.support.real_clis import UNSHARE, can_unshare

WORKFLOW = """
    x-step: &step 'echo "$0" >> "$SIDE/marks"; sleep 0.01; echo "$0($1)"'
    nodes:
      first: {run: [bash, -c, *step, first, ""]}
      each:
        for_each: [a, b, c]
        run: [bash, -c, *step, "each[{{ index }}]", "{{ item }} {{ nodes.first.output }}"]
      loop:
        needs: [first]
        repeat: {max: 2, until: iteration.number == 2}
        nodes:
          step:
            env: {LAST: "{{ iteration.previous.step.output if iteration.previous }}"}
            run: [bash, -c, *step, "step#{{ iteration.number }}", "{{ env.LAST }}"]
      rescued:
        needs: [each, loop]
        run: "false"
        on_error:
          then: recover
          branch:
            backup: {run: [bash, -c, *step, backup, "{{ nodes.each.output | join }}"]}
            polish: {run: [bash, -c, *step, polish, "{{ nodes.backup.output }} {{ nodes.step.output }}"]}
    finally:
      tidy: {run: [bash, -c, *step, tidy, ""]}
"""
UNBROKEN = "polish(backup(each[0](a first())each[1](b first())each[2](c first())) step#2(step#1()))"
EVENTS_BEFORE_THE_END = 43


def test_the_unbroken_run(project):
    assert project.run(WORKFLOW).exits(0).output == UNBROKEN
    assert len(project.events()) == EVENTS_BEFORE_THE_END + 1


@pytest.mark.parametrize("seed", range(100))
@pytest.mark.slow
def test_after_sigkill_at_any_point_a_resume_gives_the_same_output_and_repeats_no_success(project, seed):
    runner = project.start_run(WORKFLOW, "-q", "--events", "/dev/stderr")
    for _ in range(1 + seed % EVENTS_BEFORE_THE_END):
        runner.stderr.readline()
    time.sleep(random.Random(seed).uniform(0, 0.004))  # Moves the point of death; it waits for nothing.
    runner.kill()
    runner.wait()

    shown = project.sandrun("show", "last", "--json").exits(0)
    assert shown.json["status"] in ("crashed", "succeeded")
    assert '"running"' not in shown.out
    whole_lines = (project.run_folders[0] / "events.jsonl").read_text().split("\n")[:-1]
    succeeded = {event.get("path") for event in map(json.loads, whole_lines) if event.get("status") == "succeeded"}

    resumed = shown if shown.json["status"] == "succeeded" else project.resume().exits(0)
    assert resumed.output == UNBROKEN
    assert [path for path, count in Counter(project.marks).items() if count > 1 and path in succeeded] == []


def test_show_names_the_node_that_a_crash_cut_off(project):
    runner = project.start_run({"nodes": {"a": {"run": "echo so far; mark a; sleep 1000"}}})
    wait_for(lambda: project.marks and "so far\n" in project.everything_recorded())
    runner.kill()
    runner.wait()
    shown = project.sandrun("show", "last").exits(0).out
    assert ": crashed" in shown and "Node a: cancelled" in shown and "stdout    so far" in shown


def test_a_torn_last_line_is_reported_and_loses_nothing_before_it(project):
    project.run("nodes: {a: {run: mark a}, b: {run: switch go}}").exits(1)
    journal = project.run_folders[0] / "events.jsonl"
    journal.write_bytes(journal.read_bytes()[:-20])
    shown = project.sandrun("show", "last", "--json").exits(0)
    assert "was cut short" in shown.err
    assert (shown.json["status"], shown.statuses) == ("crashed", {"a": "succeeded", "b": "failed"})
    project.flip("go")
    assert "was cut short" in project.resume().exits(0).err
    assert (project.marks, project.events()[-1]["status"]) == (["a"], "succeeded")


FILLING = """
    nodes:
      a: {run: mark a}
      b: {run: 'mark b; switch room || HOW', on_error: continue}
      c: {run: mark c}
    finally: {tidy: {run: mark tidy}}
"""


@pytest.mark.parametrize("how", ["head -c 2000000 /dev/zero", "cat /dev/zero > $SANDRUN_HOME/filler || true"])
@pytest.mark.slow
def test_a_full_disk_fails_the_run_clearly_and_a_resume_goes_on(project, how):
    if not can_unshare("--mount"):
        pytest.skip("a small disk is made in a mount namespace, and `unshare --mount` does not work here")
    project.write("flow.yaml", FILLING.replace("HOW", how).replace("c: {run: mark c}", "c: {run: mark c; echo c}"))
    project.home.mkdir()
    script = """
        mount -t tmpfs -o size=1m tmpfs "$SANDRUN_HOME"
        sandrun run flow.yaml; echo "exit $?"
        sandrun run flow.yaml 2>&1 | grep -c 'no record can be written'
        mount -o remount,size=9m "$SANDRUN_HOME"; touch "$SIDE/room"
        sandrun resume last -q; echo "exit $?"
    """
    ran = project.command(*UNSHARE, "--mount", "bash", "-c", script).exits(0)
    assert "RecordError" in ran.err and "No space left on device" in ran.err
    assert ran.out == "exit 1\n1\nc\nexit 0\n"
    assert (project.marks.count("a"), project.marks.count("tidy")) == (1, 2)

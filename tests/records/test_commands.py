"""`runs`, `show`, `logs`, `stats`, `clean` and `--events`."""

import json
import os
import re
import shutil
import time

import pytest

from tests.support.agents import fake_claude, one_agent
from tests.support.project import wait_for, whole_lines

QUICK = {"nodes": {"a": {"value": 1}}}
WAITING = {"nodes": {"a": {"run": "echo one; mark a; await go; echo two >&2"}, "b": {"run": "echo three"}}}


@pytest.mark.slow
def test_show_says_which_node_failed_why_after_how_long_on_what_and_at_what_cost(project):
    fake_claude(project, 'say("I looked at list[int]."); fail("Credit balance is too low", 400, tokens=1234)')
    nodes = {
        "topic": {"run": "echo bees"},
        **one_agent(prompt="Write about\n{{ nodes.topic.output }}.", when="true")["nodes"],
    }
    run_id = project.run({"nodes": nodes}).exits(1).json["run_id"]
    shown = project.sandrun("show", run_id[:4]).exits(0).out
    assert re.search(r"Node ask: failed after [\d.]+m?s", shown)
    assert re.search(r"prompt +Write about\n +bees\.", shown)
    for part in (
        "Credit balance is too low",
        "flow.yaml:4",
        "claude --print",
        "I looked at list[int].",
        "1,234 tokens in",
    ):
        assert part in shown
    ask = project.sandrun("show", "last", "ask", "--json").exits(0).nodes["ask"]
    assert (ask["given"]["prompt"], ask["condition"], ask["usage"]["input_tokens"]) == (
        "Write about\nbees.",
        "true",
        1234,
    )


@pytest.mark.slow
def test_show_and_logs_reach_one_item_and_an_earlier_attempt(project):
    project.run(
        {
            "nodes": {
                "g": {"for_each": ["x", "y"], "nodes": {"a": {"run": ["echo", "{{ item }}{{ run.attempt }}"]}}},
                "b": {"fail": "No."},
            }
        }
    )
    project.resume().exits(1)
    assert re.search(r"output +y2", project.sandrun("show", "last", "a[1]").exits(0).out)
    assert project.sandrun("logs", "last", "a[1]", "--attempt", "1").exits(0).out == "==> a[1: y] stdout <==\ny1\n"
    assert project.sandrun("logs", "last", "g").exits(0).out.count("==>") == 2
    for item in ("g[1]", "g[1: y]", "a[1: y]"):
        assert project.sandrun("logs", "last", item).exits(0).out == "==> a[1: y] stdout <==\ny2\n"


def test_a_run_or_node_that_does_not_exist_is_refused(project):
    assert "there is no run `last`" in project.sandrun("show", "last").exits(2).err
    project.run({"nodes": {"build": {"value": 1}}})
    assert "did you mean `build`?" in project.sandrun("logs", "last", "biuld").exits(2).err
    assert "only 1 attempt" in project.sandrun("show", "last", "--attempt", "2").exits(2).err
    for twin in ("abc1", "abc2"):
        (project.home / "runs" / twin).mkdir()
    assert "fits several runs" in project.sandrun("resume", "abc").exits(2).err


@pytest.mark.slow
def test_events_and_logs_can_be_followed_while_the_run_is_live(project):
    events = project.side / "events.jsonl"
    runner = project.start_run(WAITING, "--events", events)
    wait_for(lambda: project.marks)
    assert [json.loads(line)["type"] for line in whole_lines(events)][:3] == [
        "run_created",
        "attempt_started",
        "node_started",
    ]
    assert project.sandrun("runs", "--json").json[0]["status"] == "running"
    follower = project.start("sandrun", "logs", "last", "--follow", bufsize=0)
    assert [follower.stdout.readline() for _ in range(2)] == [b"==> a stdout <==\n", b"one\n"]
    project.flip("go")
    project.finish(runner).exits(0)
    assert project.finish(follower).exits(0).out == "==> a stderr <==\ntwo\n==> b stdout <==\nthree\n"
    assert events.read_bytes() == (project.run_folders[0] / "events.jsonl").read_bytes()


@pytest.mark.slow
def test_twenty_runs_at_once_in_one_folder_keep_their_records_apart(project):
    project.write(
        "flow.yaml",
        {"inputs": {"n": {}}, "nodes": {"a": {"run": ["bash", "-c", "mark; await go; echo $0", "{{ inputs.n }}"]}}},
    )
    runners = [project.start("sandrun", "run", "flow.yaml", "--json", "-i", f"n={number}") for number in range(20)]
    wait_for(lambda: len(project.marks) == 20)
    project.flip("go")
    for number, runner in enumerate(runners):
        folder = project.home / "runs" / project.finish(runner).exits(0).json["run_id"]
        assert project.events(folder)[-1]["output"] == str(number)
        assert (folder / "attempt-1/001-a/stdout.log").read_text() == f"{number}\n"
    assert [run["status"] for run in project.sandrun("runs", "--json").json] == ["succeeded"] * 20


def test_runs_lists_newest_first_and_passes_over_a_damaged_record(project):
    ids = [project.run(workflow).json["run_id"] for workflow in (QUICK, QUICK, {"nodes": {"gate": {"fail": "No."}}})]
    journal = project.home / "runs" / ids[1] / "events.jsonl"
    journal.write_text(journal.read_text().replace('"attempt_started"', "damage"))
    listed = project.sandrun("runs").exits(0)
    rows = [line.split() for line in listed.out.splitlines()[1:]]
    assert [(row[0], row[2], row[-1]) for row in rows] == [(ids[2], "failed", "gate"), (ids[0], "succeeded", "1")]
    assert "events.jsonl:2: this line of the record is damaged" in listed.err


def test_stats_gives_count_failure_rate_and_percentiles_of_what_really_ran(project):
    nodes = {
        "each": {"for_each": "range(100)", "value": "{{ 1 / (item % 4) }}", "on_error": "continue"},
        "gate": {"fail": "No."},
    }
    project.run({"nodes": nodes})
    events = project.events()
    for event in events:
        if event["type"] == "node_finished" and event["index"] is not None:
            event["seconds"] = 100 - event["index"]
    (project.run_folders[0] / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    project.resume().exits(1)
    stats = project.sandrun("stats", "flow.yaml", "--json").exits(0).nodes
    assert stats["each"].pop("usage")["usd"] is None
    assert stats["each"] == {"count": 100, "failures": 25, "failure_rate": 0.25, "p50": 50, "p95": 95, "p99": 99}
    assert stats["gate"]["count"] == 2
    assert project.sandrun("stats", "flow.yaml").out.splitlines()[1].split() == [
        "each",
        "100",
        "25%",
        "50s",
        "1m35s",
        "1m39s",
    ]


def test_a_misspelt_name_in_capitals_gets_a_suggestion(project):
    project.run({"nodes": {"BUILD": {"run": "true"}}}).exits(0)
    assert "did you mean `BUILD`?" in project.sandrun("logs", "last", "BUILDD").exits(2).err


@pytest.mark.slow
def test_clean_goes_by_age_or_count_and_never_takes_a_live_run(project):
    old, middle, new = (project.home / "runs" / project.run(QUICK).json["run_id"] for _ in range(3))
    os.utime(old / "events.jsonl", (time.time() - 40 * 86400,) * 2)
    assert "--older-than" in project.sandrun("clean").exits(0).out and old.exists()
    assert old.name in project.sandrun("clean", "--older-than", "30d", "--dry-run").exits(0).out and old.exists()
    project.sandrun("clean", "--older-than", "30d").exits(0)
    assert set(project.run_folders) == {middle, new}
    project.sandrun("clean", "--keep", "1").exits(0)
    assert project.run_folders == [new]
    runner = project.start_run(WAITING)
    wait_for(lambda: project.marks)
    assert project.sandrun("clean", "--keep", "0").exits(0).out == "Removed 1 run; kept 1 still running.\n"
    project.flip("go")
    run_id = project.finish(runner).exits(0).json["run_id"]
    assert [path.name for path in project.home.glob("*/[!.]*")] == [run_id, run_id]


def test_records_go_to_the_users_state_folder_by_default(project):
    del project.env["SANDRUN_HOME"]
    run_id = project.run(one_agent("echo")).exits(0).json["run_id"]
    assert len(list((project.root / "user").glob(f"**/sandrun/runs/{run_id}/events.jsonl"))) == 1
    assert [path.name for path in project.dir.iterdir()] == ["flow.yaml"]


def test_the_newest_run_is_found_whatever_became_of_the_catalogue(project):
    ids = [project.run({"nodes": {"a": {"fail": "No."}}}).json["run_id"] for _ in range(3)]
    catalogue = project.home / "runs/.catalogue"
    whole = catalogue.read_bytes()
    for content in (whole, b"", whole[:-5], whole[:-40], b"\xff\0junk", whole + whole):
        catalogue.write_bytes(content)
        assert [run["run_id"] for run in project.sandrun("runs", "--json").exits(0).json] == ids[::-1]
    shutil.rmtree(project.home / "runs" / ids[2])
    assert project.sandrun("run", "flow.yaml", "--resume", "--json").exits(1).json["run_id"] == ids[1]


def test_the_table_of_runs_has_the_newest_20_and_says_so(project):
    project.run({"nodes": {"a": {"value": 1}}})
    for number in range(20):
        shutil.copytree(project.run_folders[0], project.home / f"runs/copy{number}")
    ran = project.sandrun("runs").exits(0)
    assert (ran.out.count("succeeded"), "--all" in ran.err) == (20, True)
    assert project.sandrun("runs", "--all").out.count("succeeded") == len(project.sandrun("runs", "--json").json) == 21


@pytest.mark.parametrize("is_back", [False, True])
def test_clean_finishes_an_interrupted_removal_unless_the_run_is_back(project, is_back):
    run_id = project.run({"nodes": {"a": {"run": 'touch "$SANDRUN_ARTIFACTS/kept"'}}}).json["run_id"]
    record = project.home / "runs" / run_id
    leftover = shutil.copytree(record, record.with_name(f".unfinished-{run_id}"))
    os.utime(leftover, (time.time() - 86400,) * 2)
    if not is_back:
        shutil.rmtree(record)
    project.sandrun("clean", "--keep", "5").exits(0)
    assert not leftover.exists()
    assert (project.home / "artifacts" / run_id / "kept").exists() == is_back


def test_clean_removes_read_only_folders_among_the_artifacts(project):
    project.run({"nodes": {"a": {"run": 'cd "$SANDRUN_ARTIFACTS"; mkdir -p a/b; touch a/b/c; chmod 500 a/b a'}}})
    without_roots_rights = ("unshare", "--user") if os.geteuid() == 0 else ()
    project.command(*without_roots_rights, "sandrun", "clean", "--keep", "0").exits(0)
    assert not [*project.home.glob("artifacts/*/a")] and not project.run_folders

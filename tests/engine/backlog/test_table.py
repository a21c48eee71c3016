"""`items`, and the table that leads a run's summary, `show` and the step summary."""

import re

import pytest

from tests.support.backlog import HOPELESS

SECOND_TRY = "if test -e bad; then mv bad good; else touch bad; fi"


def row(text, start):
    (line,) = (line.strip() for line in text.splitlines() if line.strip().startswith(f"{start} "))
    return re.split(r"  +", line)


@pytest.mark.slow
def test_items_lists_each_key_and_says_how_to_go_on(backlog, repo):
    assert "No item" in backlog.items().exits(0).out
    backlog.list(7, n8=HOPELESS)
    backlog.run().exits(1)
    out = backlog.items().exits(0).out
    assert row(out, "7") == ["7", "Issue 7", "done", repo.git("rev-parse", "main")[:10], "$0.2500", "Fixed 7."]
    assert row(out, "8")[:5] == ["8", "Issue 8", "parked", backlog.entries["8"]["branch"], "$0.5000"]
    assert row(out, "8:") == [f"8: {backlog.entries['8']['worktrees'][0]}"]
    for command in re.findall("sandrun items .*", out):
        repo.shell(command).exits(0)
    assert backlog.states == {"7": "done", "8": "skipped"}


def test_an_item_can_be_skipped_before_it_is_seen_and_reopened_once_it_is_done(backlog):
    backlog.define({"run": ["mark", "{{ item.number }}"]})
    backlog.list(1, 2)
    assert "2 (not seen yet)" in backlog.items("--skip", "2").exits(0).err
    backlog.run().exits(0)
    assert "Reopened 0 items" in backlog.items("--reopen", "all").exits(0).err
    assert "no item `3`" in backlog.items("--reopen", "1", "--reopen", "3").exits(2).err
    backlog.run().exits(0)
    backlog.items("--reopen", "1", "--reopen", "issue[2]").exits(0)
    backlog.run().exits(0)
    assert backlog.calls() == "1 1 2"


@pytest.mark.slow
def test_an_item_that_has_left_the_list_is_marked_or_if_never_taken_forgotten(backlog, repo):
    backlog.list(2, 3, n1=HOPELESS)
    repo.flip("limit-2")
    backlog.run().exits(1)
    backlog.list()
    backlog.run().exits(0)
    assert {key: each["listed"] for key, each in backlog.entries.items()} == {"1": False, "2": False}


def test_past_a_thousand_finished_items_only_the_json_has_the_oldest(backlog):
    backlog.items(*(f"--skip=k{key}" for key in range(1000))).exits(0)
    assert "Not shown" not in backlog.items().exits(0).out
    backlog.items("--skip=new").exits(0)
    out = backlog.items().exits(0).out
    assert "\nk0 " not in out and "\nnew " in out and "Not shown: 1 older finished item." in out
    assert len(backlog.entries) == 1001


def test_items_refuses_a_file_without_once_per(repo):
    repo.write("flow.yaml", {"nodes": {"a": {"run": "true"}}})
    assert "has no `once_per`" in repo.sandrun("items", "flow.yaml").exits(2).err


@pytest.mark.slow
def test_the_table_leads_and_an_early_rounds_check_is_no_failure(backlog, repo):
    backlog.list(1)
    backlog.run().exits(0)
    backlog.list(1, n2=SECOND_TRY, n3=HOPELESS)
    ran = backlog.run(env={"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(repo.side / "summary")}).exits(1)
    for text in (ran.err[ran.err.index("failed after", ran.err.rindex("\nRun ")) :], repo.sandrun("show", "last").out):
        lines = [line.split() for line in text.splitlines()[2:6]]
        assert [line[0] for line in lines] == ["ITEM", "issue[2]", "issue[3]", "issue:"]
        assert (lines[1][3], lines[1][5], lines[2][3]) == ("done", "$0.5000", "parked")
        assert "1 done before this run" in text and "check[2" not in text
    summary = (repo.side / "summary").read_text()
    assert summary.index("| `issue[3]` | `Issue 3` | `parked` |") < summary.index("```") and "check[2" not in summary


def test_any_for_each_has_the_table_and_a_long_one_keeps_the_worst(repo):
    node = {"for_each": "range(50)", "run": ["sh", "-c", "echo said $0; test $0 != 42", "{{ item }}"]}
    repo.write("flow.yaml", {"keep_going": True, "nodes": {"try": node}})
    for text in (repo.sandrun("run", "flow.yaml").exits(1).err, repo.sandrun("show", "last").out.split("\n  file")[0]):
        assert row(text, "try[42]")[1] == "failed" and row(text, "try[1]")[1:] == ["succeeded", "said 1"]
        assert "and 30 more items" in text

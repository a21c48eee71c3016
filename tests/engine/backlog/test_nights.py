"""Which items a run takes, and what it remembers of each."""

import pytest

from tests.support.backlog import AGENT, HOPELESS, LANDING
from tests.support.cut_steps import kill_everything
from tests.support.project import wait_for
from tests.support.repository import files_on, worktree_folders

GIVE_UP = {"branch": {"tell": {"run": "mark gave-up"}}, "then": "recover"}


@pytest.mark.slow
def test_a_later_run_takes_only_what_is_new_also_after_clean(backlog, repo):
    backlog.list(7, 9, n8=HOPELESS)
    first = backlog.run().exits(1)
    assert (first.error["node"], first.error["retryable"], backlog.calls()) == ("issue[8]", False, "7 8 8 9")
    repo.sandrun("clean", "--keep", "0").exits(0)
    backlog.list(6, 7, 9, n8=HOPELESS)
    second = backlog.run().exits(0)
    assert (second.output, second.json["passed_over"], backlog.calls()) == (["Fixed 6."], {"issue": {"done": 2}}, "6")
    assert backlog.states == {"6": "done", "7": "done", "8": "parked", "9": "done"}
    assert files_on(repo, "main") == ["6.txt", "7.txt", "9.txt", "tracked.txt"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "retry"])
def test_an_item_is_parked_at_its_second_failure(backlog, command):
    backlog.list(2, n1="exit 1")
    if command == "run":
        assert backlog.run().exits(1).error["retryable"] is True
        assert backlog.states == {"1": "open", "2": "done"}
    flags = ["--backoff", "0"] if command == "retry" else []
    assert backlog.run(*flags, command=command).exits(1).error["retryable"] is False
    assert (backlog.calls(), backlog.states["1"]) == ("1 2 1", "parked")


@pytest.mark.slow
def test_a_handled_failure_fails_nothing_and_counts_all_the_same(backlog):
    backlog.define({**LANDING, "on_error": GIVE_UP})
    backlog.list(n1="exit 1")
    for _ in range(3):
        backlog.run().exits(0)
    assert (backlog.calls(), backlog.states) == ("1 gave-up 1 gave-up", {"1": "parked"})


@pytest.mark.slow
def test_after_counts_the_failures_of_all_runs(backlog):
    backlog.define({**LANDING, "on_error": {**GIVE_UP, "after": 2}})
    backlog.list(2, n1="exit 1")
    backlog.run().exits(1)
    backlog.run().exits(0)
    assert backlog.calls() == "1 2 1 gave-up"


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["limit", "outage"])
@pytest.mark.parametrize("inside", [False, True])
def test_a_providers_failure_stops_the_node_and_is_no_fault_of_the_items(backlog, repo, trouble, inside):
    handled = {**LANDING, "on_error": GIVE_UP}
    backlog.define({"nodes": {"fix": handled}} if inside else handled)
    backlog.list(1, 2, 3)
    repo.flip(f"{trouble}-2")
    for _ in range(2):
        assert backlog.run("--keep-going").exits(1).error["kind"] in ("rate_limit", "server")
    assert (backlog.calls(), backlog.states) == ("1 2 2", {"1": "done", "2": "open", "3": "open"})


@pytest.mark.parametrize("only", [None, "rate_limit"])
def test_in_any_for_each_a_limit_is_handled_only_if_it_is_named(backlog, repo, only):
    on_error = {"fallback": "none", **({"only": only} if only else {})}
    items = [{"number": 1, "do": "true"}]
    repo.flip("limit-1")
    repo.run({"nodes": {"all": {"for_each": items, "nodes": {"fix": {**AGENT, "on_error": on_error}}}}}).exits(
        0 if only else 1
    )


@pytest.mark.slow
def test_a_resume_pays_for_no_parked_item_but_still_fails_for_it(backlog, repo):
    backlog.list(2, 3, n1=HOPELESS)
    repo.flip("limit-3")
    first = backlog.run().exits(1)
    backlog.unflip("limit-3")
    second = backlog.run("--resume").exits(1)
    assert (second.json["run_id"], second.error["node"]) == (first.json["run_id"], "issue[1]")
    assert [each["state"] for each in second.json["items"]] == ["parked", "done", "done"]
    assert "1 succeeded, 1 failed" in second.json["tally"]
    third = backlog.run("--resume").exits(0)
    assert (third.json["attempt"], backlog.calls()) == (1, "1 1 2 3 3")


@pytest.mark.slow
def test_a_failure_after_the_backlog_is_resumed_with_the_items_outputs(backlog, repo):
    backlog.define(LANDING, gate={"run": "switch go"}, end={"value": "{{ nodes.issue.output }}"})
    backlog.list(1, 2)
    backlog.run().exits(1)
    repo.flip("go")
    repo.edit("{{ item.do }}", "{{ item.do }} # carefully")
    assert (backlog.run("--resume").exits(0).output, backlog.calls()) == (["Fixed 1.", "Fixed 2."], "1 2")


@pytest.mark.slow
@pytest.mark.parametrize("how", [["run", "flow.yaml"], ["resume", "last"]])
def test_a_new_value_reopens_a_parked_item_but_no_finished_one(backlog, repo, how):
    backlog.list(2, n1=HOPELESS)
    backlog.run().exits(1)
    backlog.list(n1="rm bad; touch good", n2="touch again")
    repo.sandrun(*how).exits(0)
    assert (backlog.calls(), files_on(repo, "main")) == ("1 1 2 1", ["2.txt", "good", "tracked.txt"])


def test_an_unfinished_item_is_given_its_new_value_on_a_resume(backlog, repo):
    nodes = {"read": {"run": ["mark", "{{ item.title }}"]}, "number": {"run": ["mark", "{{ item.number }}"]}}
    backlog.define({"nodes": {"number": nodes["number"], "read": nodes["read"], "gate": {"run": "switch go"}}})
    backlog.set_list([{"number": 1, "title": "old"}])
    backlog.run().exits(1)
    repo.flip("go")
    backlog.set_list([{"title": "new", "number": 1}])
    backlog.run("--resume").exits(0)
    assert backlog.calls() == "1 old new"


def test_the_order_of_an_items_fields_is_no_new_value(backlog):
    backlog.set_list([{"number": 1, "do": HOPELESS}])
    backlog.run().exits(1)
    backlog.set_list([{"do": HOPELESS, "number": 1}])
    backlog.run().exits(0)
    assert backlog.calls() == "1 1"


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["run", "flow.yaml", "--resume"], ["resume", "last"]])
def test_a_red_main_stops_the_run_after_five_items_and_one_command_reopens_them(backlog, repo, flags):
    repo.write("bad", "main is red\n")
    repo.commit()
    backlog.list(*range(1, 8))
    ran = backlog.run(command="retry").exits(1)
    assert backlog.calls() == "1 1 2 2 3 3 4 4 5 5" and "sandrun items flow.yaml --reopen all" in ran.error["hint"]
    repo.git("rm", "--quiet", "bad")
    repo.commit()
    assert "Reopened 5 items" in backlog.items("--reopen", "all").exits(0).err
    repo.sandrun(*flags).exits(0)
    assert (backlog.calls(), len(files_on(repo, "main")), worktree_folders(repo)) == ("6 7", 8, [])


def test_a_success_ends_a_row_of_failures(backlog):
    backlog.define({"run": ["test", "{{ item.number }}", "=", "5"]})
    backlog.list(*range(1, 10))
    assert "8 items failed" in backlog.run().exits(1).error["hint"]


def test_an_items_failure_cancels_no_other(backlog):
    backlog.define({**LANDING, "max_parallel": 2})
    backlog.list(n1="exit 1", n2="until grep -qr Agent[E]rror $SANDRUN_HOME/runs; do sleep 0.01; done; touch late")
    backlog.run().exits(1)
    assert backlog.states == {"1": "open", "2": "done"}


@pytest.mark.slow
@pytest.mark.parametrize("node", [LANDING, {**AGENT, "worktree": {"merge": True}}])
def test_an_obstructed_checkout_costs_neither_a_failure_nor_a_call(backlog, repo, node):
    backlog.define(node)
    backlog.list(1, 2)
    repo.write("1.txt", "mine\n")
    for _ in range(2):
        assert backlog.run().exits(1).error["type"] == "MergeError"
    assert backlog.entries["1"]["failures"] == 0
    (repo.dir / "1.txt").unlink()
    backlog.run().exits(0)
    assert (backlog.calls(), repo.git("show", "main:1.txt")) == ("1 2", "fixed\n")


def test_a_conflict_is_the_items_own_and_a_merge_by_hand_finishes_it(backlog, repo):
    backlog.define({**AGENT, "worktree": {"merge": True}})
    backlog.list(2, n1=f"echo theirs > tracked.txt; cd {repo.dir}; echo ours > tracked.txt; git commit -qam Mine")
    backlog.run().exits(1)
    assert backlog.states == {"1": "parked", "2": "done"}
    repo.git("merge", "--quiet", "--no-edit", "-X", "theirs", backlog.entries["1"]["branch"])
    backlog.run().exits(0)
    assert (backlog.calls(), backlog.states["1"]) == ("1 2", "done")


def test_the_runs_timeout_leaves_an_item_open(backlog):
    backlog.list(n1="sleep 1000")
    assert backlog.run("--timeout", "0.5s").exits(1).error["type"] == "RunTimeoutError"
    assert (backlog.states, backlog.entries["1"]["failures"]) == ({"1": "open"}, 0)


@pytest.mark.slow
def test_a_live_run_holds_its_item_until_it_is_killed(backlog, repo):
    backlog.list(2, n1="echo half >> 1.txt; switch go || { mark waiting; sleep 1000; }")
    running = backlog.start()
    wait_for(lambda: "waiting" in repo.marks)
    assert [each["state"] for each in backlog.run().exits(0).json["items"]] == ["held", "done"]
    assert backlog.states["1"] == "held" and "holds `1`" in backlog.items("--skip", "1").exits(2).err
    kill_everything(repo, running)
    repo.flip("go")
    backlog.run().exits(0)
    assert (backlog.calls(), repo.git("show", "main:1.txt")) == ("1 waiting 2 1", "half\nhalf\n")


@pytest.mark.slow
def test_runs_side_by_side_take_each_item_once(backlog, repo):
    backlog.define({"run": ["mark", "{{ item.number }}"], "max_parallel": 3})
    backlog.list(*range(60))
    for running in [backlog.start() for _ in range(3)]:
        repo.finish(running).exits(0)
    assert sorted(map(int, repo.marks)) == list(range(60))


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--resume"]])
@pytest.mark.parametrize(
    "node", [LANDING, {"nodes": {"fix": LANDING}}, {"nodes": {"a": AGENT}, "worktree": {"merge": "main"}}]
)
def test_a_kill_just_after_a_landing_has_nothing_paid_or_landed_twice(backlog, repo, node, flags):
    backlog.define(node)
    backlog.list(n1="echo once >> tracked.txt")
    repo.git("switch", "--quiet", "--create", "day-job")
    stall = 'case " $* " in *" fetch "*) switch go || { touch $SIDE/landed; sleep 1000; };; esac'
    repo.program("git", f'PATH=/usr/bin:/bin git "$@" || exit; {stall}')
    running = backlog.start()
    wait_for((repo.side / "landed").exists)
    kill_everything(repo, running)
    repo.flip("go")
    backlog.run(*flags).exits(0)
    assert (backlog.calls(), backlog.states) == ("1", {"1": "done"})
    assert repo.git("show", "main:tracked.txt") == "original\nonce\n"


@pytest.mark.slow
def test_an_item_that_waits_for_an_answer_is_left_to_its_run(backlog, repo):
    backlog.define({"nodes": {"sure": {"ask": "Fix {{ item.number }}?"}, "fix": LANDING}})
    backlog.list(14, 15)
    asking = backlog.run().exits(3).json["run_id"]
    backlog.run().exits(0)
    repo.sandrun("answer", asking, "approve", "--node", "sure[15]").exits(0)
    repo.sandrun("resume", asking).exits(3)
    assert (backlog.calls(), backlog.states) == ("15", {"14": "waiting", "15": "done"})


def test_from_takes_again_only_an_item_that_it_names(backlog, repo):
    backlog.define({"run": ["mark", "{{ item.number }}"]}, gate={"run": "false"})
    backlog.list(1, 0, 14)
    backlog.run().exits(1)
    repo.resume("--from", "issue[14: Issue 14]").exits(1)
    repo.resume("--from", "issues").exits(1)
    assert backlog.calls() == "0 1 14 14"


def test_a_run_whose_record_of_a_parked_item_is_discarded_still_fails(backlog, repo):
    backlog.list(n1=HOPELESS)
    backlog.run().exits(1)
    assert repo.resume("--from", "issues").exits(1).error["node"] == "issue[1]"
    assert backlog.calls() == "1 1"


def test_each_outer_item_has_keys_of_its_own(repo):
    inner = {"for_each": [1], "once_per": "item", "run": "mark fix"}
    for _ in range(2):
        repo.run({"nodes": {"project": {"for_each": ["api", "web"], "nodes": {"issue": inner}}}}).exits(0)
    assert repo.marks == ["fix", "fix"]
    assert "several backlogs have `1`" in repo.sandrun("items", "flow.yaml", "--reopen", "1").exits(2).err


def test_a_loop_around_a_backlog_takes_each_item_in_one_round(repo):
    inner = {"for_each": "range(iteration.number)", "once_per": "item", "run": ["mark", "{{ item }}"]}
    loop = {"repeat": {"max": 3, "until": "iteration.number == 3"}, "nodes": {"issue": inner}}
    repo.run({"nodes": {"loop": loop}}).exits(0)
    assert repo.marks == ["0", "1", "2"]


@pytest.mark.slow
def test_failed_takes_a_parked_item_again_if_its_failure_was_handled(backlog, repo):
    backlog.define({**LANDING, "on_error": "continue"})
    backlog.list(2, n1=HOPELESS)
    backlog.run().exits(0)
    repo.flip("lenient")
    repo.resume("--failed").exits(0)
    assert (backlog.calls(), backlog.states) == ("1 1 2", {"1": "done", "2": "done"})


def test_a_night_is_not_refused_for_the_attempts_of_earlier_ones(backlog, repo):
    repo.edit("nodes:", "max_attempts: 1\nnodes:")
    backlog.list(1)
    repo.flip("outage-1")
    backlog.run().exits(1)
    backlog.unflip("outage-1")
    assert "has used its max_attempts, so this is a new run" in backlog.run("--resume").exits(0).err


@pytest.mark.slow
def test_a_spent_budget_leaves_the_rest_open(backlog, repo):
    repo.edit("nodes:", "budget: {usd: 0.4}\nnodes:")
    backlog.list(1, 2, 3)
    assert backlog.run().exits(1).error["type"] == "BudgetError"
    assert (backlog.states["3"], backlog.entries["3"]["failures"]) == ("open", 0)
    backlog.run().exits(0)
    assert backlog.calls() == "1 2 3"


@pytest.mark.slow
def test_items_in_the_checkout_that_a_later_one_undoes_are_not_done(backlog):
    backlog.define({**AGENT, "check": ["test", "-e", "{{ item.number }}.txt"]})
    backlog.list(1, 2, n3="rm 1.txt 2.txt; touch 3.txt")
    backlog.run().exits(1)
    assert backlog.states == {"1": "open", "2": "open", "3": "done"}
    backlog.run().exits(0)
    assert (backlog.calls(), set(backlog.states.values())) == ("1 2 3 1 2", {"done"})


@pytest.mark.slow
def test_a_resume_finds_an_item_that_was_undone_before_the_run_stopped(backlog, repo):
    backlog.define({**AGENT, "check": ["test", "-e", "{{ item.number }}.txt"]}, gate={"run": "switch go"})
    backlog.list(n1="touch 1.txt other", n2="rm 1.txt; touch 2.txt")
    backlog.run().exits(1)
    repo.flip("go")
    repo.resume().exits(1)
    assert backlog.states == {"1": "open", "2": "done"}

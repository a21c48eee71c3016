"""What stands around a question is the same after a wait as in an unbroken run."""

import pytest

pytestmark = pytest.mark.slow

BRANCH = {"branch": {"gate": {"ask": "Go on after {{ nodes.test.stdout }}?"}}, "then": "recover"}
FAILING = {"run": "mark test; echo $$; switch passes"}


def approve(project, *flags):
    project.sandrun("answer", "last", "approve", *flags).exits(0)


@pytest.mark.parametrize(
    "nodes",
    [
        {"test": {**FAILING, "on_error": BRANCH}},
        {"test": {**FAILING, "idempotent": False, "on_error": {**BRANCH, "after": 2}}},
        {"test": {**FAILING, "for_each": ["a"], "worktree": True, "on_error": BRANCH}},
        {"group": {"nodes": {"test": {**FAILING, "idempotent": False}}, "on_error": BRANCH}},
    ],
    ids=["command", "act", "item in a worktree", "group"],
)
def test_a_failure_stands_while_its_error_branch_waits(repo, nodes):
    repo.run({"nodes": nodes}).exits(3)
    repo.resume().exits(3)
    approve(repo)
    (name,) = nodes
    assert repo.resume().exits(0).nodes[name]["handled"] == "branch"
    assert repo.marks == ["test"]


@pytest.mark.parametrize("change", ["files", "definition", "--from"])
def test_a_failure_whose_branch_waits_is_tried_again_after_a_change(repo, change):
    repo.run({"nodes": {"test": {**FAILING, "on_error": BRANCH}}}).exits(3)
    repo.flip("passes")
    if change == "files":
        repo.write("tracked.txt", "mended")
    elif change == "definition":
        repo.edit("echo", "printf")
    ran = repo.resume(*(["--from", "test"] if change == "--from" else []))
    assert ran.exits(0).statuses["test"] == "succeeded"


@pytest.mark.parametrize("stop", [{"ask": "Good?"}, {"run": "switch passes"}], ids=["wait", "failure"])
def test_patience_counts_what_a_round_changed_before_it_stopped(repo, stop):
    nodes = {"edit": {"run": "echo more >> tracked.txt"}, "stop": stop}
    repeat = {"max": 3, "patience": 1, "until": "iteration.number == 2"}
    repo.run({"nodes": {"loop": {"repeat": repeat, "nodes": nodes}}}).exits(3 if "ask" in stop else 1)
    approve(repo) if "ask" in stop else repo.flip("passes")
    repo.resume().exits(3 if "ask" in stop else 0)
    assert (repo.dir / "tracked.txt").read_text().count("more") == 2


def test_a_report_written_during_the_wait_is_no_change_of_the_group(repo):
    repo.run({"nodes": {"group": {"expect": {"changes": True}, "nodes": {"gate": {"ask": "Good?"}}}}}).exits(3)
    repo.sandrun("report", "last", "-o", "report.html").exits(0)
    approve(repo)
    assert "changed nothing" in repo.resume().exits(1).error["message"]


def test_an_answer_under_always_run_holds_while_the_run_waits_for_another(project):
    nodes = {"each": {"always_run": True, "for_each": ["a", "b"], "nodes": {"gate": {"ask": "{{ item }}?"}}}}
    project.run({"nodes": nodes}).exits(3)
    approve(project, "--node", "gate[0]")
    project.resume().exits(3)
    approve(project, "--node", "gate[1]")
    project.resume().exits(0)


def test_a_failure_elsewhere_runs_the_finally_of_groups_that_wait(project):
    workflow = """
    timeout: 1h
    nodes:
      outer:
        timeout: 1h
        nodes:
          inner:
            nodes: {up: {run: mark up, always_run: true}, gate: {ask: Good?}}
            finally: {down: {run: [mark, "inner {{ run.error.node if run.error else 'ok' }}"]}}
        finally: {tidy: {run: mark outer}}
      other:
        needs: []
        run: |
          until grep -qs '"waiting"' "$SANDRUN_HOME"/runs/*/events.jsonl; do sleep 0.01; done
          switch passes
    finally: {last: {run: mark last}}
    """
    project.run(workflow).exits(1)
    assert project.take_marks() == ["up", "inner other", "outer", "last"]
    project.flip("passes")
    project.resume().exits(3)
    approve(project)
    project.resume().exits(0)
    assert project.marks == ["up", "inner ok", "outer", "last"]


@pytest.mark.parametrize("changes", [True, False])
def test_edits_during_the_wait_are_no_change_of_the_group(repo, changes):
    repo.run({"nodes": {"group": {"expect": {"changes": changes}, "nodes": {"gate": {"ask": "Good?"}}}}}).exits(3)
    repo.write("tracked.txt", "mine")
    repo.resume().exits(3)
    repo.write("new.txt", "mine")
    repo.commit()
    repo.resume().exits(3)
    approve(repo)
    ran = repo.resume().exits(1 if changes else 0)
    assert ("changed nothing" in ran.err) == changes


def test_a_group_keeps_its_own_changes_across_a_wait_and_gets_none_of_a_node_before_it(repo):
    group = {"expect": {"changes": False}, "nodes": {"edit": {"run": "echo a >> own.txt"}, "gate": {"ask": "Good?"}}}
    repo.run({"nodes": {"before": {"run": "echo $$ > tracked.txt"}, "group": group}}).exits(3)
    repo.write("own.txt", "a\nmine\n")
    repo.write("new.txt", "mine")
    repo.resume("--from", "before").exits(3)
    approve(repo)
    assert repo.resume().exits(1).error["detail"] == "own.txt"


def test_a_write_that_no_node_looked_at_stays_the_groups_across_a_wait(repo):
    stray = {"cwd": str(repo.side), "run": f"echo stray > '{repo.dir}/tracked.txt'"}
    repo.run({"nodes": {"group": {"expect": {"changes": False}, "nodes": {"a": stray, "b": {"ask": "Good?"}}}}}).exits(
        3
    )
    approve(repo)
    assert repo.resume().exits(1).error["detail"] == "tracked.txt"

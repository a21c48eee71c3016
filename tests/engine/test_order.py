import pytest


def test_a_node_follows_the_one_above_unless_it_has_needs(project):
    workflow = """
        nodes:
          slow: {run: await go; mark slow}
          after-slow: {run: mark after-slow}
          quick: {needs: [], run: mark quick}
          after-quick: {needs: quick, run: mark after-quick; touch $SIDE/go}
          last: {needs: [after-slow, after-quick], run: mark last}
    """
    project.run(workflow).exits(0)
    assert project.marks == ["quick", "after-quick", "slow", "after-slow", "last"]


def test_a_skipped_node_does_not_skip_its_followers_and_gives_no_output(project):
    workflow = """
        nodes:
          group: {when: false, nodes: {inner: {run: mark inner}}}
          seen: {value: "{{ [nodes.group.success, nodes.inner.status] }}"}
          last: {when: nodes.group.success, value: 1}
    """
    ran = project.run(workflow).exits(0)
    assert ran.output == [False, "skipped"]
    assert ran.statuses == {"group": "skipped", "inner": "skipped", "seen": "succeeded", "last": "skipped"}


def test_after_a_failure_no_waiting_node_takes_its_slot(project):
    workflow = """
        nodes:
          bad: {run: "false"}
          waiting: {needs: [], run: mark waiting}
          outer: {needs: [], nodes: {inner: {nodes: {deep: {run: mark deep}}}}}
    """
    ran = project.run(workflow, "--max-parallel", "1").exits(1)
    assert (ran.statuses["waiting"], ran.statuses["deep"], project.marks) == ("pending", "pending", [])


def test_keep_going_lets_independent_nodes_finish(project):
    workflow = """
        max_parallel: 1
        nodes:
          bad: {run: exit 3}
          dependent: {run: mark dependent}
          free: {needs: [], run: mark free}
          also-bad: {run: exit 4}
    """
    ran = project.run(workflow, "--keep-going").exits(1)
    assert ran.statuses == {"bad": "failed", "dependent": "pending", "free": "succeeded", "also-bad": "failed"}
    assert (ran.error["node"], ran.output) == ("bad", None)


@pytest.mark.slow
def test_the_wait_for_a_slot_does_not_count_against_a_timeout(project):
    workflow = """
        max_parallel: 1
        nodes:
          hog: {run: sleep 3}
          leaf: {needs: [], run: "true", timeout: 2}
          group: {needs: [], timeout: 2, nodes: {inner: {run: "true"}}}
    """
    project.run(workflow).exits(0)


def test_a_groups_timeout_cancels_its_nodes_runs_its_finally_and_can_be_handled(project):
    workflow = """
        nodes:
          group:
            timeout: 300ms
            on_error: {fallback: "{{ nodes.group.error.message }}"}
            nodes: {slow: {run: sleep 1000, on_error: continue}}
            finally: {tidy: {run: [mark, "{{ run.error.type }}", "{{ nodes.slow.status }}"]}}
    """
    assert project.run(workflow).exits(0).output.endswith("timeout of 300ms; still running: slow")
    assert project.marks == ["NodeTimeoutError cancelled"]


def test_no_strategy_catches_the_runs_timeout(project):
    workflow = """
        timeout: 300ms
        nodes:
          slow: {run: sleep 1000, on_error: {fallback: rescued}}
        finally: {tidy: {run: mark tidy}}
    """
    ran = project.run(workflow).exits(1)
    assert (ran.error["type"], ran.error["retryable"], project.marks) == ("RunTimeoutError", True, ["tidy"])

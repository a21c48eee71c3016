import pytest

from tests.support.agents import calls, fake_claude, one_agent


def test_continue_goes_on_and_the_failure_is_plainly_marked(project):
    workflow = """
        nodes:
          bad: {run: echo partial; exit 3, on_error: continue}
          seen: {value: "{{ [nodes.bad.success, nodes.bad.error.type, nodes.bad.exit_code, nodes.bad.stdout] }}"}
    """
    ran = project.run(workflow).exits(0)
    assert ran.output == [False, "CommandError", 3, "partial\n"]
    assert (ran.nodes["bad"]["status"], ran.nodes["bad"]["handled"]) == ("failed", "continue")
    assert "1 failed but handled" in ran.err and "handled   bad, by continue: CommandError" in ran.err
    assert "failed, handled by continue" in project.sandrun("show", "last").exits(0).out


@pytest.mark.parametrize("reads", ["bad", "group"])
def test_the_output_of_a_failed_node_is_an_error_that_points_to_success(project, reads):
    nodes = {
        "group": {"nodes": {"bad": {"run": "echo error text; false", "on_error": "continue"}}},
        "next": {"agent": "echo", "prompt": f"Use {{{{ nodes.{reads}.output }}}}"},
    }
    error = project.run({"nodes": nodes}).exits(1).error
    assert (error["type"], error["node"], error["retryable"]) == ("TemplateError", "next", False)
    assert "success` first" in error["message"]


@pytest.mark.parametrize(
    ("fallback", "output"), [("{{ nodes.bad.error.exit_code }}", 3), (None, None), ({"a": [False]}, {"a": [False]})]
)
def test_a_fallback_becomes_the_output(project, fallback, output):
    nodes = {
        "bad": {"run": "exit 3", "on_error": {"fallback": fallback}},
        "next": {"value": ["{{ nodes.bad.output }}"]},
    }
    ran = project.run({"nodes": nodes}).exits(0)
    assert (ran.output, ran.nodes["bad"]["handled"]) == ([output], "fallback")


BRANCH = """
    nodes:
      bad:
        run: exit 3
        on_error:
          then: THEN
          branch:
            alert: {run: [mark, "{{ nodes.bad.error.type }}"]}
            backup: {run: BACKUP}
      next: {run: [echo, "got {{ nodes.bad.output }}"]}
"""


@pytest.mark.slow
def test_a_recovering_branch_reads_the_error_and_gives_the_output(project):
    ran = project.run(BRANCH.replace("THEN", "recover").replace("BACKUP", "echo spare")).exits(0)
    assert (ran.output, ran.nodes["bad"]["handled"], project.marks) == ("got spare", "branch", ["CommandError"])


@pytest.mark.parametrize(("then", "backup"), [("stop", "'true'"), ("stop", "exit 9"), ("recover", "exit 9")])
def test_a_branch_that_stops_or_fails_leaves_the_first_error(project, then, backup):
    ran = project.run(BRANCH.replace("THEN", then).replace("BACKUP", backup)).exits(1)
    assert (ran.error["node"], ran.error["exit_code"], ran.nodes["bad"]["handled"]) == ("bad", 3, None)
    assert ("its error branch failed too, at backup" in ran.err) == (backup == "exit 9")
    assert (project.marks, ran.statuses["next"]) == (["CommandError"], "pending")


def test_a_branch_that_is_not_needed_is_skipped(project):
    ran = project.run(BRANCH.replace("THEN", "stop").replace("exit 3", "echo fine")).exits(0)
    assert (ran.statuses["alert"], project.marks) == ("skipped", [])


def test_a_fallback_that_fails_leaves_the_first_error(project):
    ran = project.run({"nodes": {"bad": {"run": "exit 3", "on_error": {"fallback": "{{ 1 / 0 }}"}}}}).exits(1)
    assert ran.error["type"] == "CommandError" and "its fallback failed too" in ran.err


def test_a_groups_strategy_handles_what_fails_inside_and_spares_its_siblings(project):
    workflow = """
        nodes:
          group:
            on_error: {fallback: rescued}
            nodes: {bad: {run: "false"}, slow: {needs: [], run: sleep 1000}}
          release: {run: touch $SIDE/go}
          sibling: {needs: [], run: await go}
    """
    ran = project.run(workflow).exits(0)
    assert ran.statuses == {
        "group": "failed",
        "bad": "failed",
        "slow": "cancelled",
        "release": "succeeded",
        "sibling": "succeeded",
    }


class TestFinally:
    WORKFLOW = """
        nodes: {work: {run: WORK}}
        finally:
          first: {run: mark first; exit 9}
          second: {run: [mark, "{{ run.error.node if run.error else 'no error' }}"]}
          only-if-first-worked: {needs: [first], run: mark never}
    """

    def test_never_hides_the_first_error(self, project):
        ran = project.run(self.WORKFLOW.replace("WORK", "exit 3")).exits(1)
        assert (ran.error["node"], project.marks) == ("work", ["first", "work"])
        assert "clean-up failed too" in ran.err

    def test_can_fail_a_run(self, project):
        ran = project.run(self.WORKFLOW.replace("WORK", "echo fine")).exits(1)
        assert (ran.error["node"], ran.output, project.marks) == ("first", None, ["first", "no error"])

    def test_of_a_cancelled_group_runs_before_the_outer_one(self, project):
        workflow = """
            nodes:
              group: {nodes: {slow: {run: touch $SIDE/go; sleep 1000}}, finally: {inner: {run: mark inner; false}}}
              bad: {needs: [], run: await go; false}
            finally: {outer: {run: mark outer}}
        """
        assert (project.run(workflow).exits(1).error["node"], project.marks) == ("bad", ["inner", "outer"])

    def test_does_not_delay_the_cancelling_of_siblings(self, project):
        workflow = """
            nodes:
              group: {nodes: {bad: {run: await ready; false}}, finally: {tidy: {run: await ended}}}
              slow: {needs: [], run: "trap 'touch $SIDE/ended' EXIT; touch $SIDE/ready; sleep 1000"}
        """
        assert project.run(workflow).exits(1).statuses["tidy"] == "succeeded"


class TestAfter:
    def workflow(self, project, script, **top):
        fake_claude(project, script)
        group = {"on_error": "continue", **one_agent(on_error={"fallback": "fixed text", "after": 3})}
        return {**top, "nodes": {"group": group}}

    @pytest.mark.slow
    def test_the_nth_failure_applies_the_strategy(self, project):
        assert "applies at failure 3" in project.run(self.workflow(project, "fail('busy', 529)")).exits(1).err
        project.resume().exits(1)
        assert project.resume().exits(0).output == "fixed text"
        assert len(calls(project)) == 3

    @pytest.mark.parametrize(
        ("status", "flags", "top"), [(401, [], {}), (529, ["--last-attempt"], {}), (529, [], {"max_attempts": 1})]
    )
    def test_applies_at_once_when_no_retry_will_come(self, project, status, flags, top):
        assert (
            project.run(self.workflow(project, f"fail('no', {status})", **top), *flags).exits(0).output == "fixed text"
        )

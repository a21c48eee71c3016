"""`output_schema` and `expect`."""

import signal

import pytest

from tests.support.agents import SIGNAL, calls, fake_claude, one_agent
from tests.support.project import wait_for

SCHEMA = {
    "type": "object",
    "required": ["items"],
    "properties": {"items": {"type": "array", "items": {"$ref": "#/$defs/item"}}},
    "$defs": {"item": {"type": "integer"}},
}
GOOD = '{"items": [1, 2]}'


def parse_all(project, answers):
    node = {
        "for_each": "inputs.answers",
        "agent": "echo",
        "prompt": "{{ item }}",
        "output_schema": SCHEMA,
        "on_error": "continue",
    }
    workflow = {"inputs": {"answers": {"type": "json", "default": [GOOD, *answers]}}, "nodes": {"a": node}}
    runs = project.run(workflow).exits(0).nodes["a"]["runs"]
    return [runs[f"a[{index + 1}]"] for index in range(len(answers))]


def test_structured_output_is_found_bare_fenced_and_after_prose(project):
    answers = [
        f"  {GOOD}\n",
        f"Here it is:\n```json\n{GOOD}\n```\nSee [1] and {{}} for more.",
        f"```\n{GOOD}\n```",
        f"I looked at {{braces}} and [links](x). The result is {GOOD}.",
        f'A draft:\n```json\n{{"items": [9]}}\n```\nCorrected: {GOOD}',
        f"```python\nx = {{}}\n```\nSo:\n\n{GOOD}\n\n{SIGNAL}",
        f"Ranges such as [1-3 are open.\n\n{GOOD}",
    ]
    assert [run["output"] or run["error"] for run in parse_all(project, answers)] == [{"items": [1, 2]}] * len(answers)


def test_an_invalid_answer_names_the_path_and_no_part_or_draft_passes_for_it(project):
    cases = {
        'Sure: {"items": [1, "two"]}': "at $.items[1]:\n'two' is not of type 'integer'",
        "I could not do it.": "no valid JSON",
        f'For example\n{GOOD}\nbut really\n{{"items": 3}}': "at $.items",
        f'{{"wrapped": {GOOD}, "cut off': "no valid JSON",
        f'{{"draft": true,\n"inner":\n{GOOD}\n': "no valid JSON",
        '{"items": [NaN]}': "no valid JSON",
        '{"items": [], "deep": ' + "[" * 600 + "]" * 600 + "}": "nests deeper than the limit",
    }
    for (answer, message), run in zip(cases.items(), parse_all(project, list(cases)), strict=True):
        assert (run["status"], run["error"]["type"]) == ("failed", "OutputError"), answer
        assert message in run["error"]["message"]
        assert answer in project.everything_recorded()


def test_the_agent_is_told_the_schema_and_its_raw_answer_is_kept(project):
    fake_claude(project, 'answer("No JSON today.")')
    error = project.run(one_agent(output_schema=SCHEMA)).exits(1).error
    assert '"required": ["items"]' in calls(project)[0]["prompt"]
    assert error["reported"] == (project.dir / error["log"] / "answer.txt").read_text() == "No JSON today."


def test_a_remote_ref_is_refused_and_never_fetched(project, server):
    schema = {"properties": {"a": {"$ref": f"{server.url}/schema.json"}}}
    assert (
        "sandrun fetches nothing"
        in project.run({"nodes": {"a": {"value": {"a": 1}, "output_schema": schema}}}).exits(2).err
    )
    assert server.requests == []


def test_a_command_a_value_and_a_group_can_have_a_schema(project):
    project.write("schema.yaml", "type: integer\nminimum: 2")
    nodes = {"a": {"run": "echo 3", "output_schema": "schema.yaml"}, "b": {"value": "{{ nodes.a.output - 2 }}"}}
    ran = project.run({"nodes": {"g": {"nodes": nodes, "output_schema": "schema.yaml"}}}).exits(1)
    assert (ran.error["node"], ran.error["detail"]) == ("g", "1 is less than the minimum of 2")


class TestExpectChanges:
    def run(self, repo, script, changes=True):
        fake_claude(repo, f'os.system({script!r}); answer("All fixed!")')
        return repo.run(one_agent(expect={"changes": changes}))

    @pytest.mark.parametrize(
        "script", ["true", "touch tracked.txt", "git add --all", "echo x > $SANDRUN_ARTIFACTS/note"]
    )
    def test_fails_an_agent_that_changed_nothing(self, repo, script):
        repo.write("tracked.txt", "dirty before the run\n")
        assert self.run(repo, script).exits(1).error["type"] == "ExpectationError"

    @pytest.mark.parametrize(
        "script",
        [
            "echo more >> tracked.txt",
            "touch new",
            "rm tracked.txt",
            "chmod +x tracked.txt",
            "touch new; git add new; git commit -qm x",
        ],
    )
    def test_counts_any_change_committed_or_not(self, repo, script):
        repo.write("tracked.txt", "dirty before the run\n")
        self.run(repo, script).exits(0)

    def test_does_not_count_sandruns_own_files(self, repo):
        repo.write("flow.yaml", {"nodes": {"a": {"run": "seq 9", "expect": {"changes": True}}}})
        repo.shell("SANDRUN_HOME=records sandrun run flow.yaml -v --events events.jsonl 2> log.txt").exits(1)
        assert "changed nothing" in (repo.dir / "log.txt").read_text()

    def test_false_names_what_changed(self, repo):
        assert self.run(repo, "touch new", changes=False).exits(1).error["detail"] == "new"

    def test_counts_an_earlier_attempts_changes_but_not_the_users(self, repo):
        fake_claude(
            repo, 'switch("edit") and os.system("touch made"); fail("down") if switch("down") else answer("Done.")'
        )
        repo.flip("down")
        repo.run(one_agent(expect={"changes": True})).exits(1)
        repo.shell("rm $SIDE/down; touch by-the-user")
        assert repo.resume().exits(1).error["type"] == "ExpectationError"
        repo.shell("touch $SIDE/down $SIDE/edit")
        assert repo.resume().exits(1).error["type"] == "AgentError"
        repo.shell("rm $SIDE/down $SIDE/edit")
        repo.resume().exits(0)

    def test_counts_those_of_an_attempt_that_was_killed(self, repo):
        node = {"run": "switch go || { touch made; mark made; sleep 1000; }", "expect": {"changes": True}}
        runner = repo.start_run({"nodes": {"a": node}})
        wait_for(lambda: repo.marks)
        runner.send_signal(signal.SIGKILL)
        runner.wait()
        repo.flip("go")
        repo.resume().exits(0)

    def test_works_before_the_first_commit(self, project):
        project.git("init", "--quiet")
        self.run(project, "touch new; git add new; git commit -qm first").exits(0)

    def test_outside_git_fails_before_the_agent_is_paid(self, project):
        assert "need a git repository" in self.run(project, "true").exits(1).err
        assert calls(project) == []


def test_expected_files_may_be_globs_templates_and_artifacts(project):
    files = ["out/*.md", "{{ run.artifacts }}/plan", "{{ 'a[1]' }}", "missing.txt", "{{ '*' }}"]
    node = {"run": "mkdir out; touch out/a.md 'a[1]' $SANDRUN_ARTIFACTS/plan", "expect": {"files": files}}
    assert "did not find 'missing.txt', '*' in" in project.run({"nodes": {"a": node}}).exits(1).error["message"]

"""How a `check` is validated, planned, shown, stubbed and told to an agent."""

import re

import jsonschema
import pytest

from tests.support.agents import calls, fake_claude
from tests.support.terminal import Terminal

COUNTING = "open('tracked.txt', 'w').write(str(call_number)); answer(f'Try {call_number}.')"
SECOND_TRY = 'echo starting; grep -q 2 tracked.txt || { echo "1 failed"; exit 3; }'
EDIT = {"agent": "claude", "prompt": "Fix it.", "check": SECOND_TRY}
FIX = {**EDIT, "repeat": {"max": 3}}
USED = {"check": "echo of-file", "nodes": {"inner": {"run": "true"}}}
EVERY_FORM = {
    "check": ["echo", "of-workflow"],
    "nodes": {
        "leaf": {"run": "true", "check": {"run": "echo $A", "timeout": "1m", "env": {"A": "of-leaf"}}},
        "alone": {"check": "echo alone\necho too\n", "on_error": "continue"},
        "group": {"check": "echo of-group", "nodes": {"each": {"for_each": ["a"], "check": ["echo", "{{ item }}"]}}},
        "use": {"uses": "used.yaml", "check": "echo of-use"},
    },
    "finally": {"bye": {"run": "true"}},
}


@pytest.fixture
def every_form(repo):
    repo.write("used.yaml", USED)
    repo.write("flow.yaml", EVERY_FORM)
    return repo


class TestBeforeARun:
    def test_graph(self, every_form):
        assert every_form.sandrun("graph", "flow.yaml").exits(0).out.splitlines()[:6] == [
            "flow  check `echo of-workflow`",
            "├─ leaf  run; check `echo $A`",
            "├─ alone  check `echo alone ...`; on error continue",
            "├─ group  group; check `echo of-group`",
            "│  └─ each  check `echo {{ item }}`; for each of 1 item",
            "├─ use  uses used.yaml; check `echo of-file`; check `echo of-use`",
        ]

    def test_graph_and_dry_run_name_what_is_protected(self, repo):
        repo.write("flow.yaml", {"protect": True, "nodes": {"fix": {**EDIT, "protect": ["tests", "*.lock"]}}})
        first, second = repo.sandrun("graph", "flow.yaml").exits(0).out.splitlines()
        assert first == "flow  protects the tests" and second.endswith("; protects tests, *.lock")
        plan = repo.sandrun("run", "flow.yaml", "--dry-run").exits(0).out
        assert 'protect   ["tests", "*.lock"]' in plan and plan.count("Do not change or delete the existing") == 2

    def test_mermaid_puts_the_workflows_check_before_its_finally(self, every_form):
        chart = every_form.sandrun("graph", "flow.yaml", "--mermaid").exits(0).out
        use, check = re.search(r'subgraph (\w+)\["use:', chart)[1], re.search(r'(\w+)\["check .*of-workflow', chart)[1]
        assert f"{use} --> {check}\n" in chart and re.findall(r"(\w+) -\.-> run_finally", chart) == [check]

    def test_a_dry_run_lists_the_checks_in_the_order_of_a_run(self, every_form):
        planned = re.findall(r"\d+\. (\S+\.check) \(check\)", every_form.sandrun("run", "flow.yaml", "--dry-run").out)
        started = re.findall(r"(?m)^\[(\S+?\.check).* started", every_form.sandrun("run", "flow.yaml").exits(0).err)
        assert planned == started and len(planned) == 7

    def test_the_schema_takes_every_form_and_no_other_key(self, project):
        schema = jsonschema.Draft7Validator(project.sandrun("schema").json)
        assert schema.is_valid(EVERY_FORM)
        for node in ({"check": {"run": "a", "cwd": "b"}}, {"check": {"timeout": 1}}, {"check": "a", "stdin": "b"}):
            assert not schema.is_valid({"nodes": {"a": node}}), node

    @pytest.mark.parametrize(
        ("workflow", "clocks"),
        [
            ("nodes: {a: {check: x}}", "2h"),
            ("nodes: {a: {check: x, timeout: 5s}}", "10s"),
            ("{defaults: {timeout: 1m}, nodes: {a: {check: x}}}", "2m"),
            ("nodes: {a: {run: x, timeout: 1s, check: {run: y, timeout: 2s}, repeat: {max: 3}}}", "11s"),
        ],
    )
    def test_validate_counts_a_checks_clock_once_more(self, project, workflow, clocks):
        project.write("flow.yaml", workflow)
        assert f"valid, 1 node; its clocks allow {clocks} at" in project.sandrun("validate", "flow.yaml").exits(0).out

    @pytest.mark.parametrize(
        ("check", "problem"),
        [
            ("[ruff check ., pytest -q]", "`ruff check .` is more than a word; write the command as a string"),
            ("'{{ inputs.test }}'", 'a `check` string is never a template.*`eval "\\$VALUE"`'),
            ("{run: a, cwd: b}", "put `cwd` on its node"),
            ("{run: a, tiemout: 1}", "did you mean `timeout`"),
            ("[a, '{{ nodes.a.check.stdot }}']", "did you mean `stdout`"),
            ("''", "`check`: give a command"),
            ("[]", "`check`: give a command"),
        ],
    )
    def test_a_faulty_check_is_refused(self, project, check, problem):
        project.write("flow.yaml", f"inputs: {{test: {{default: a}}}}\nnodes: {{a: {{run: x, check: {check}}}}}")
        assert re.search(f"flow.yaml:2:.*{problem}", project.sandrun("validate", "flow.yaml").exits(2).err)


class TestAfterARun:
    def test_templates_read_a_check_and_that_of_the_last_round(self, repo):
        fake_claude(repo, COUNTING)
        prompt = "Fix it. {{ iteration.previous and iteration.previous.fix.check.exit_code }}"
        nodes = {"fix": {**FIX, "prompt": prompt}, "alone": {"check": "echo fine"}}
        output = ["{{ nodes.fix.check.stdout }}", "{{ nodes.fix.check.success }}", "{{ nodes.alone.output }}"]
        assert repo.run({"nodes": nodes, "output": output}).exits(0).output == ["starting\n", True, "fine"]
        assert calls(repo)[1]["prompt"].startswith("Fix it. 3\n")

    @pytest.mark.parametrize(
        ("fix", "tally"),
        [
            (FIX, "1 succeeded"),
            ({"repeat": {"max": 3}, "check": "true", "nodes": {"edit": EDIT}}, "2 succeeded"),
            (
                {"repeat": {"max": 3}, "check": "true", "nodes": {"edit": {**EDIT, "for_each": [1]}}},
                "2 succeeded; 1 item of edit: 1 succeeded",
            ),
            ({**FIX, "for_each": [1]}, "1 succeeded; 1 item of fix: 1 succeeded"),
        ],
    )
    def test_a_failed_round_of_a_loop_that_succeeds_is_no_failure(self, repo, fix, tally):
        fake_claude(repo, COUNTING)
        ran = repo.run({"nodes": {"fix": fix}}).exits(0)
        assert ran.json["tally"] == tally and f": {tally}\n" in ran.err
        assert set(ran.statuses.values()) == {"succeeded"}
        assert not any("failed" in node.get("outcomes", ()) for node in ran.nodes.values())
        assert re.search(r"(?m)^\[.+#1\] failed after \S+: CheckError: .* code 3: 1 failed$", ran.err), ran.err
        assert "handled" not in ran.err + repo.sandrun("show", "last").out

    @pytest.mark.parametrize(
        ("workflow", "tally"),
        [
            ({"nodes": {"a": {"check": "false"}}}, "1 failed"),
            ({"nodes": {"a": {"check": "false", "on_error": "continue"}}}, "1 failed but handled"),
            ({"nodes": {"a": {"run": "true"}}, "check": "false"}, "1 succeeded, 1 failed"),
            ({"nodes": {"a": {"check": "test -e tracked.txt"}, "b": {"run": "rm *.txt"}}}, "2 succeeded, 1 failed"),
        ],
    )
    def test_a_check_is_counted_only_if_it_fails_alone(self, repo, workflow, tally):
        assert repo.run(workflow).json["tally"] == tally

    def test_a_loop_that_runs_out_shows_the_last_failure_and_the_last_words(self, repo):
        fake_claude(repo, COUNTING)
        fix = {**FIX, "check": "echo got $(cat tracked.txt); false", "repeat": {"max": 2}}
        ran = repo.run({"nodes": {"fix": fix}}).exits(1)
        for text in (ran.err.partition("\nRepeatLimitError")[2], repo.sandrun("show", "last").out):
            assert re.search(r"code 1:\s+got 2\s+reported +Try 2\.", text), text

    def test_show_logs_and_stats_know_a_check_by_its_name(self, repo):
        fake_claude(repo, COUNTING)
        repo.run({"nodes": {"fix": FIX}}).exits(0)
        assert "exit code  3" in repo.sandrun("show", "last", "fix.check#1").exits(0).out
        assert repo.sandrun("logs", "last", "fix.check").exits(0).out.count("starting") == 2
        assert re.search(r"fix +2 +50%.*\nfix.check +2 +50%", repo.sandrun("stats", "flow.yaml").exits(0).out)

    @pytest.mark.slow
    def test_the_live_view_keeps_a_failed_rounds_cause_until_the_loop_succeeds(self, repo):
        fake_claude(repo, f"while call_number == 2 and not switch('go'): time.sleep(0.01)\n{COUNTING}")
        repo.write("flow.yaml", {"nodes": {"fix": FIX}})
        terminal = Terminal(repo, "exec sandrun run flow.yaml", columns=200)
        screen = terminal.shows("round 2 of 3", "● round 2")
        assert re.search(r"├ ! round 1 .* claude\n│ └ ✗ fix.check .* code 3: 1 failed\n", screen), screen
        repo.flip("go")
        assert re.search(r"✓ fix .* 2 rounds\nRun .*: 1 succeeded\n", terminal.ends(0))


class TestCases:
    def run(self, project, case):
        project.write("flow.yaml", {"nodes": {"test": {"check": "mark real", "repeat": {"max": 2}}}})
        project.write("flow.test.yaml", {"cases": {"one": case}})
        return project.sandrun("test")

    @pytest.mark.parametrize("name", ["test", "test.check"])
    def test_a_node_that_only_has_a_check_goes_by_either_name(self, project, name):
        stubs = {name: "fine", f"{name}#1": {"exit_code": 1}}
        expect = {"output": "fine", "nodes": {name: {"calls": 2}}, "prompts": {name: {"contains": "mark real"}}}
        assert "no case reached" not in self.run(project, {"stubs": stubs, "expect": expect}).exits(0).out
        assert project.marks == []
        self.run(project, {"real": [name]}).exits(0)
        assert project.marks == ["real"]

    def test_items_of_a_backlog_go_by_their_keys(self, repo):
        lint = {"for_each": ["a#1", "a#2"], "once_per": "item", "max_parallel": 1}
        ran = repo.run({"nodes": {"lint": {**lint, "check": ["test", "{{ item }}", "=", "a#2"]}}}).exits(1)
        assert ran.nodes["lint"]["items"] == {"failed": 1, "succeeded": 1}
        repo.write("flow.test.yaml", case := repo.sandrun("test", "--from-run", "last").exits(0).out)
        assert "lint.check[a#1]:" in case
        repo.sandrun("test", "flow.yaml").exits(0)
        assert "once per item" in repo.sandrun("graph", "flow.yaml").out
        assert "once_per  item" in repo.sandrun("run", "flow.yaml", "--dry-run").out

    def test_both_names_at_once_are_refused(self, project):
        assert "is the same call" in self.run(project, {"stubs": {"test": "a", "test.check": "b"}}).exits(2).err
        assert "has a stub too" in self.run(project, {"stubs": {"test": "a"}, "real": ["test.check"]}).exits(2).err

    @pytest.mark.parametrize(("node", "code"), [("a", 0), ("a.check", 0), ("b", 1)])
    def test_a_failed_check_is_an_error_of_its_node_too(self, project, node, code):
        project.write("flow.yaml", {"nodes": {"a": {"run": "x", "check": "y"}, "b": {"run": "z"}}})
        case = {"stubs": {"a": {}, "a.check": {"exit_code": 1}}, "expect": {"error": {"node": node}}}
        project.write("flow.test.yaml", {"cases": {"one": case}})
        project.sandrun("test").exits(code)

    @pytest.mark.parametrize(
        ("nodes", "expected"),
        [
            ({"fix": FIX}, "output: Try 2."),
            ({"fix": {**FIX, "worktree": {"merge": True}, "for_each": [1]}}, "status: succeeded"),
            ({"fix": {**FIX, "check": "false"}}, "type: RepeatLimitError"),
            ({"fix": EDIT}, "node: fix.check"),
            ({"a": {"check": "grep original *.txt"}, "b": {"agent": "claude", "prompt": "Go."}}, "node: a.check"),
        ],
    )
    def test_a_case_from_a_run_takes_the_same_course(self, repo, nodes, expected):
        fake_claude(repo, COUNTING)
        repo.run({"nodes": nodes})
        case = repo.sandrun("test", "--from-run", "last").exits(0).out
        repo.write("flow.test.yaml", case)
        assert expected in case and "output: Try 1." in case
        assert "no case reached" not in repo.sandrun("test", "flow.yaml").exits(0).out


class TestBriefing:
    """The agent runs what it is told to, and answers with what that printed."""

    AGENT = r"""
        import re, subprocess
        told = re.findall(r"```\n(.*)\n```\nYou may run it|use this command: (.*)", prompt)
        printed = [subprocess.run(a or b, shell=True, capture_output=True, text=True).stdout for a, b in told]
        open("made", "w").write("x")
        answer("".join(printed) or "nothing")
    """

    def run(self, repo, workflow, **options):
        fake_claude(repo, self.AGENT)
        repo.write("sub/file", "")
        repo.commit()
        ran = repo.run({"defaults": {"agent": "claude"}, **workflow}, **options).exits(0)
        allowed = re.findall(r"--allowedTools=Bash\((.*?) \*\)", " ".join(calls(repo)[0]["argv"]))
        return "".join(ran.nodes["edit"]["output"]).strip(), [
            re.sub(r".*/check-\w+/run", "SCRIPT", each) for each in allowed
        ]

    @pytest.mark.parametrize(
        ("keys", "printed", "allowed"),
        [
            ({"check": "echo a && echo b"}, "a\nb", ["echo a", "echo b"]),
            ({"check": 'eval "$TEST"', "env": {"TEST": "echo a"}}, "a", ["echo a"]),
            ({"check": 'bash -c "$TEST"', "env": {"TEST": "echo a"}}, "a", ["SCRIPT"]),
            ({"check": "A=1 printenv A"}, "1", ["SCRIPT"]),
            ({"check": ["echo", "a  $b"]}, "a  $b", ["SCRIPT"]),
            ({"check": {"run": "printenv A", "env": {"A": "it's"}}}, "it's", ["SCRIPT"]),
            ({"check": "echo a | cat", "permissions": "full"}, "a", []),
        ],
    )
    def test_only_the_check_is_allowed(self, repo, keys, printed, allowed):
        assert self.run(repo, {"nodes": {"edit": {"prompt": "Go.", **keys}}}) == (printed, allowed)

    def test_each_check_has_its_own_folder(self, repo):
        edit = {"agent": "claude", "prompt": "Go.", "cwd": "sub", "repeat": {"max": "{{ inputs.n }}", "until": "true"}}
        repo.write("used.yaml", {"inputs": {"n": {}}, "nodes": {"edit": edit}})
        check = {"run": "echo $ITEM $(basename $PWD)", "env": {"ITEM": "{{ item }}"}}
        nodes = {"edit": {"uses": "used.yaml", "for_each": [7], "with": {"n": "{{ item }}"}, "check": check}}
        assert self.run(repo, {"nodes": nodes}) == ("7 work", ["SCRIPT"])

    def test_a_check_in_an_error_branch_is_not_in_the_failed_nodes_folder(self, repo):
        branch = {"edit": {"prompt": "Go."}, "test": {"check": "basename $PWD"}}
        nodes = {"build": {"run": "false", "cwd": "sub", "on_error": {"branch": branch, "then": "recover"}}}
        assert self.run(repo, {"nodes": nodes}) == ("work", ["SCRIPT"])

    def test_a_later_check_is_tried_in_the_agents_worktree(self, repo):
        nodes = {"edit": {"prompt": "Go.", "worktree": {"merge": True}}, "test": {"check": "pwd", "cwd": "sub"}}
        printed, _ = self.run(repo, {"nodes": nodes})
        assert printed.startswith(str(repo.home / "worktrees")) and printed.endswith("/sub")

    def test_a_checks_secret_is_not_given_to_the_agent(self, repo):
        check = {"run": "printenv API_TOKEN | wc -c", "env": {"API_TOKEN": "{{ env.OUTER }}-hunter2-hunter2"}}
        self.run(repo, {"nodes": {"edit": {"prompt": "Go.", "check": check}}}, env={"OUTER": "x9"})
        assert "hunter2" not in repo.everything_recorded() and "hunter2" not in str(calls(repo))

    def test_a_run_with_a_script_is_exported_and_imported(self, repo):
        self.run(repo, {"nodes": {"edit": {"prompt": "Go.", "check": "echo a | cat"}}})
        repo.sandrun("export", "last", "-o", repo.side / "run.tar.gz").exits(0)
        repo.sandrun("import", repo.side / "run.tar.gz", env={"SANDRUN_HOME": str(repo.side / "other")}).exits(0)

    def test_an_agent_with_no_shell_is_not_told_to_run_it(self, repo):
        repo.write("flow.yaml", {"nodes": {"edit": {"agent": "pi", "prompt": "Go.", "check": "pytest"}}})
        plan = repo.sandrun("run", "flow.yaml", "--dry-run").exits(0).out
        assert "this check must pass" in plan and "yourself" not in plan


def test_in_a_sandbox_the_agent_can_run_its_script_but_not_change_it(repo, box):
    script = """
        script=$(grep -o '/[^ ]*/check-[0-9a-f]*/run')
        chmod u+w "$script" || true
        echo true >> "$script" || true
        "$script" > made
        tail -n 1 "$script"
    """
    providers = {"mine": {"command": ["bash", "-c", script]}}
    edit = {"agent": "mine", "prompt": "Go.", "check": "echo a | cat"}
    assert repo.run({"providers": providers, "sandbox": box, "nodes": {"edit": edit}}).exits(0).output == "echo a | cat"
    assert (repo.dir / "made").read_text() == "a\n"

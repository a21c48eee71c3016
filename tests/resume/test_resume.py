"""Another attempt pays only for what failed or changed."""

import hashlib
import signal

import pytest

from tests.support.agents import calls, fake_claude, one_agent
from tests.support.project import wait_for

CHAIN = """
    inputs: {word: {default: one}}
    nodes:
      a: {run: mark a; echo A}
      b: {agent: marking, prompt_file: prompt.md}
      c: {run: mark c}
      aside: {needs: [], run: mark aside}
      gate: {needs: [c, aside], run: switch go}
    providers: {marking: {command: [bash, -c, mark b; cat]}}
    max_parallel: 1
    output: "{{ nodes.b.output }}"
"""


@pytest.fixture
def failed(project):
    project.write("prompt.md", "{{ nodes.a.output }} {{ inputs.word }} {{ env.WORD }}")
    project.env["WORD"] = "two"
    project.run(CHAIN).exits(1)
    assert sorted(project.take_marks()) == ["a", "aside", "b", "c"]
    return project


@pytest.mark.slow
def test_in_a_shell_loop_a_node_that_succeeded_runs_once(project):
    project.write("flow.yaml", "nodes: {a: {run: mark a}, b: {run: 'mark b; test $(wc -l < $SIDE/marks) = 4'}}")
    ran = project.shell("until sandrun run flow.yaml --resume; do [ $? = 1 ] || exit 2; done").exits(0)
    assert project.marks == ["a", "b", "b", "b"]
    assert "so this is a new run" in ran.err and "attempt 3" in ran.err
    assert len(project.run_folders) == 1


def test_a_reused_node_gives_its_output_and_earlier_logs_are_kept(failed):
    failed.flip("go")
    ran = failed.resume().exits(0)
    assert (ran.output, ran.json["attempt"], failed.marks) == ("A one two", 2, [])
    assert [name for name, node in ran.nodes.items() if not node["reused"]] == ["gate"]
    assert len(list(failed.run_folders[0].glob("attempt-*/*-gate/stdout.log"))) == 2
    assert failed.sandrun("logs", "last", "a").out.endswith("A\n")


@pytest.mark.parametrize(
    ("change", "again"),
    [
        (lambda project: project.edit("mark a;", "mark a ;"), ["a", "b", "c"]),
        (lambda project: project.edit("}} {{ env", "}}, {{ env", "prompt.md"), ["b", "c"]),
        (lambda project: project.env.update(WORD="other"), ["b", "c"]),
        (lambda project: project.edit("mark b;", "mark b ;"), []),
        (lambda project: ["-i", "word=other"], ["b", "c"]),
        (lambda project: ["--from", "b"], ["b", "c"]),
        (lambda project: project.env.update(UNREAD="other"), []),
        (lambda project: project.edit("{run: mark c}", "{timeout: 5m, run: mark c}  # A comment"), []),
    ],
    ids=["command", "prompt-file", "variable", "provider", "input", "from", "unread-variable", "timeout"],
)
def test_a_change_runs_that_node_and_its_followers_again(failed, change, again):
    failed.resume(*(change(failed) or [])).exits(1)
    assert failed.marks == again


def test_a_follower_runs_again_even_if_the_attempt_that_reran_its_need_never_reached_it(project):
    project.run("nodes: {a: {run: mark a}, b: {run: mark b}, gate: {run: 'false'}}").exits(1)
    project.edit("{a: {run: mark a}, b: {", "{a: {run: mark A}, b: {when: 1 / (run.attempt - 2) != 0, ")
    project.resume().exits(1)
    project.resume().exits(1)
    assert project.marks == ["a", "b", "A", "b"]


def test_run_resume_starts_anew_for_other_inputs_and_after_a_success(failed):
    failed.flip("go")
    assert failed.run(CHAIN, "--resume", "-i", "word=other").exits(0).json["attempt"] == 1
    assert failed.run(CHAIN, "--resume").exits(0).json["attempt"] == 2
    assert "succeeded, so this is a new run" in failed.run(CHAIN, "--resume").exits(0).err
    assert len(failed.run_folders) == 3


def test_resume_keeps_the_directory_the_inputs_and_the_agent(project):
    nodes = {"ask": {"agent": "codex", "prompt": "{{ inputs.text }}"}, "gate": {"run": "switch go; pwd"}}
    project.run({"inputs": {"text": {}}, "nodes": nodes}, "-i", "text=hi", "--agent", "echo").exits(1)
    project.flip("go")
    ran = project.sandrun("resume", project.run_folders[0].name, "--json", cwd=project.side).exits(0)
    assert (ran.output, ran.nodes["ask"]["reused"]) == (str(project.dir), True)


def test_a_large_output_is_reused_from_its_file(project):
    nodes = {"big": {"for_each": [1, 2], "run": "mark big; seq 50000"}, "gate": {"run": "switch go"}}
    project.run({"nodes": nodes, "output": "{{ nodes.big.output[1].split() | length }}"}).exits(1)
    project.flip("go")
    assert (project.resume().exits(0).output, project.marks) == (50000, ["big", "big"])


def test_what_is_inside_a_reused_group_can_still_be_read(project):
    workflow = """
        nodes:
          group:
            nodes:
              each: {for_each: [a, b], run: [test, "{{ item }}", =, a], on_error: continue}
              loop:
                repeat: {max: 2, until: iteration.number == 2}
                nodes:
                  step:
                    value: "{{ 2 // (iteration.number - 1) }}"
                    on_error: {then: recover, branch: {spare: {value: 0}}}
          gate: {run: switch go}
        output:
          - "{{ nodes.each.results | rejectattr('success') | map(attribute='item') }}"
          - "{{ [nodes.step.output, nodes.spare.status] }}"
    """
    project.run(workflow).exits(1)
    project.flip("go")
    ran = project.resume().exits(0)
    assert ran.nodes["group"]["reused"]
    assert ran.output == project.run(workflow).exits(0).output == [["b"], [2, "skipped"]]


class TestHandledFailures:
    def workflow(self, reader, **keys):
        return {"nodes": {"soft": {"run": "mark soft; switch fixed", "on_error": "continue", **keys}, **reader}}

    def test_stay_as_they_are(self, project):
        project.run(self.workflow({"gate": {"run": "switch fixed"}})).exits(1)
        project.flip("fixed")
        soft = project.resume().exits(0).nodes["soft"]
        assert (soft["status"], soft["handled"], soft["reused"], project.marks) == (
            "failed",
            "continue",
            True,
            ["soft"],
        )

    @pytest.mark.parametrize(
        "reader",
        [
            {"gate": {"when": "not nodes.soft.success", "fail": "No."}},
            {
                "verdict": {"value": "{{ nodes.soft.success }}"},
                "gate": {"when": "not nodes.verdict.output", "fail": "No."},
            },
        ],
    )
    def test_run_again_if_the_node_that_failed_the_run_reads_them(self, project, reader):
        project.run(self.workflow(reader)).exits(1)
        project.flip("fixed")
        assert project.resume().exits(0).statuses["soft"] == "succeeded"

    def test_but_not_if_they_are_not_idempotent(self, project):
        project.run(self.workflow({"gate": {"value": "{{ nodes.soft.output }}"}}, idempotent=False)).exits(1)
        project.resume().exits(1)
        assert project.marks == ["soft"]

    def test_are_no_longer_handled_once_the_strategy_is_removed(self, project):
        project.run(self.workflow({"gate": {"run": "switch go"}})).exits(1)
        project.flip("go")
        project.edit("continue", "stop")
        assert project.resume().exits(1).error["node"] == "soft"


def test_always_run_runs_again_and_its_followers_only_if_its_output_changed(project):
    workflow = """
        nodes:
          setup: {always_run: true, run: mark setup; switch new && echo new || echo old}
          follower: {run: mark follower}
          gate: {run: "false"}
        finally: {undo: {run: mark undo}}
    """
    project.run(workflow).exits(1)
    project.take_marks()
    project.resume().exits(1)
    assert project.take_marks() == ["setup", "undo"]
    project.flip("new")
    project.resume().exits(1)
    assert project.marks == ["setup", "follower", "undo"]


def test_a_reused_group_does_not_clean_up_again(project):
    project.run("nodes: {g: {nodes: {a: {run: mark a}}, finally: {b: {run: mark b}}}, gate: {run: 'false'}}").exits(1)
    project.resume().exits(1)
    assert project.marks == ["a", "b"]


def test_a_group_that_its_branch_undid_runs_again(project):
    workflow = """
        nodes:
          before: {run: mark before}
          deploy:
            nodes: {install: {run: mark install}, check: {run: switch go}}
            on_error: {then: stop, branch: {undo: {run: mark undo, idempotent: false}}}
    """
    project.run(workflow).exits(1)
    project.resume().exits(1)
    project.flip("go")
    project.resume().exits(0)
    assert project.marks == ["before", "install", "undo", "install", "undo", "install"]


class TestLostEdits:
    def start(self, repo, edit):
        nodes = {
            "edit": {"run": f"mark edit; {edit}"},
            "gate": {"run": "switch go; cat tracked.txt"},
        }
        repo.run({"nodes": nodes}).exits(1)
        repo.take_marks()
        repo.flip("go")

    @pytest.mark.parametrize(
        ("edit", "loss"),
        [
            ("echo edited > tracked.txt", "git reset --hard"),
            ("echo edited > tracked.txt", "git stash"),
            (
                "echo edited > tracked.txt",
                "git clone -q . ../fresh; cp flow.yaml ../fresh; cd ..; rm -rf work; mv fresh work",
            ),
            ("echo edited > tracked.txt; git commit -qam edit", "git reset --hard HEAD~1"),
            ("echo edited > tracked.txt; touch 'a new\nfile'", "git checkout ."),
        ],
    )
    def test_are_made_again(self, repo, edit, loss):
        repo.write("other.txt", "other")
        repo.commit()
        self.start(repo, edit)
        repo.shell(loss).exits(0)
        ran = repo.resume().exits(0)
        assert (ran.output, repo.marks) == ("edited", ["edit"])
        assert "edit: to run again, as its edits are gone" in ran.err

    def test_are_made_again_in_a_file_that_was_dirty_to_begin_with(self, repo):
        repo.write("tracked.txt", "the user's\n")
        self.start(repo, "echo edited >> tracked.txt")
        repo.git("reset", "--hard")
        assert repo.resume().exits(0).output == "original\nedited"

    @pytest.mark.parametrize("further", ["echo more >> tracked.txt", "git commit -qam mine", "touch mine.txt"])
    def test_the_users_own_further_work_changes_nothing(self, repo, further):
        self.start(repo, "echo edited > tracked.txt")
        repo.shell(further).exits(0)
        repo.resume("--accept-changes").exits(0)
        assert repo.marks == []

    def test_a_file_that_the_run_itself_removed_is_not_lost(self, repo):
        repo.run("nodes: {a: {run: mark a; touch scratch}, b: {run: mark b; rm scratch}, c: {run: 'false'}}").exits(1)
        repo.resume().exits(1)
        assert repo.marks == ["a", "b"]

    @pytest.mark.parametrize("ending", ["true", "false"])
    def test_a_passing_file_of_a_parallel_node_is_nobodys_lost_work(self, repo, ending):
        nodes = {
            "quick": {"run": "await made; mark quick"},
            "release": {"run": "touch $SIDE/seen"},
            "slow": {"needs": [], "run": f"touch scratch $SIDE/made; await seen; sleep 0.3; rm scratch; {ending}"},
            "gate": {"needs": ["release", "slow"], "run": "false"},
        }
        repo.run({"nodes": nodes}).exits(1)
        repo.resume().exits(1)
        assert repo.marks == ["quick"]


def test_last_is_never_a_run_of_another_repository(repo):
    repo.run("nodes: {gate: {run: switch go; pwd}}").exits(1)
    repo.flip("go")
    assert "no run was started in this directory or repository" in repo.resume(cwd=repo.side).exits(2).err
    repo.sandrun("show", "last", cwd=repo.side).exits(0)
    (repo.dir / "src").mkdir()
    assert repo.resume(cwd=repo.dir / "src").exits(0).output == str(repo.dir)


def test_keep_going_is_remembered(project):
    project.run("{max_parallel: 1, nodes: {a: {run: 'false'}, b: {needs: [], run: switch go; mark b}}}", "--keep-going")
    project.flip("go")
    project.resume().exits(1)
    assert project.marks == ["b"]


class TestValuesCountByTheirContent:
    def rerun(self, project, node, first, second, **top):
        """Whether the node runs again when the variables change from `first` to `second`, and what is said."""
        project.run({**top, "nodes": {"a": node, "gate": {"run": "false"}}}, env=first).exits(1)
        err = project.resume(env=second).exits(1).err
        return err if len(project.marks) == 2 else None

    @pytest.mark.parametrize("script", ["echo $TARGET", "echo ${TARGET:-x}", "printenv TARGET || true"])
    def test_a_variable_that_a_script_names(self, project, script):
        said = self.rerun(project, {"run": f"mark a; {script}"}, {}, {"TARGET": "prod"})
        assert "[a] runs again, as the variable TARGET has changed" in said

    def test_a_secret_too_though_nothing_stored_gives_it_away(self, project):
        node = {"run": "mark a; : $DB"}
        assert self.rerun(project, node, {"DB": "staging-host-1"}, {"DB": "prod-host-1"}, secrets=["DB"])
        plain = hashlib.sha256(b'"staging-host-1"').hexdigest()[:16]
        assert not any(text in project.everything_recorded() for text in ("staging-host-1", plain))

    @pytest.mark.parametrize(
        ("node", "top"),
        [
            ({"run": "mark a; : $GH_TOKEN"}, {}),
            ({"run": "mark a", "stdin": "Bearer {{ env.GH_TOKEN }}"}, {}),
            ({"run": "mark a"}, {"env": {"HEADER": "Bearer {{ env.GH_TOKEN }}"}}),
        ],
    )
    def test_but_not_a_token(self, project, node, top):
        assert not self.rerun(project, node, {"GH_TOKEN": "dummy1Aq83kz0Lm"}, {"GH_TOKEN": "dummy2Pw72hd9Xe"}, **top)

    def test_nor_a_ci_runners_paths(self, project):
        first, second = (
            {"RUNNER_TEMP": f"/{n}", "GITHUB_OUTPUT": f"/{n}/{n}", "OUT": f"/{n}/out"} for n in ("one", "two")
        )
        assert not self.rerun(project, {"run": "mark a; : $GITHUB_OUTPUT $OUT"}, first, second)

    def test_an_output_is_never_restored_with_another_secret_in_it(self, project):
        project.program("migrate", "mark a; echo $DB")
        said = self.rerun(project, {"run": "migrate"}, {"DB": "host-one"}, {"DB": "host-two"}, secrets=["DB"])
        assert "a secret in its output has changed" in said


class TestRefusals:
    def test_after_success(self, project):
        project.run(one_agent("echo")).exits(0)
        assert "start afresh with `sandrun run" in project.resume("--force").exits(2).err

    def test_past_max_attempts_unless_forced(self, project):
        workflow = {"max_attempts": 2, "nodes": {"a": {"run": "mark a; false"}}}
        assert [project.run(workflow, "--resume").code for _ in range(3)] == [1, 1, 2]
        project.resume("--force").exits(1)
        assert project.marks == ["a"] * 3

    def test_of_two_resumes_one_is_refused(self, project):
        project.run({"nodes": {"a": {"run": "switch armed; mark a; await go"}}}).exits(1)
        project.flip("armed")
        both = [project.start("sandrun", *words) for words in (["resume", "last"], ["run", "flow.yaml", "--resume"])]
        refused = wait_for(lambda: next((each for each in both if each.poll() is not None), None))
        assert "is still running" in project.finish(refused).exits(2).err
        project.flip("go")
        both.remove(refused)
        project.finish(both[0]).exits(0)
        assert project.marks == ["a"]

    @pytest.mark.parametrize(("script", "code"), [("fail('down', 500)", 1), ("tool(); fail('down', 500)", 2)])
    def test_an_agent_that_must_not_repeat_has_acted_only_after_a_tool_call(self, project, script, code):
        fake_claude(project, script)
        project.run(one_agent(idempotent=False)).exits(1)
        project.resume().exits(code)
        assert len(calls(project)) == 3 - code

    def test_a_success_that_must_not_repeat_blocks_only_an_attempt_that_would_repeat_it(self, project):
        project.run("nodes: {a: {run: mark a}, send: {run: mark send, idempotent: false}, gate: {run: 'false'}}").exits(
            1
        )
        project.resume().exits(1)
        project.edit("mark a", "mark A")
        assert "would repeat send" in project.resume().exits(2).err
        assert project.marks == ["a", "send"]
        project.resume("--force").exits(1)
        assert project.marks == ["a", "send", "A", "send"]

    def test_a_new_output_of_always_run_does_not_slip_a_repeat_through(self, project):
        nodes = {
            "now": {"always_run": True, "value": "{{ run.attempt }}"},
            "send": {"run": "mark send", "idempotent": False},
            "gate": {"run": "false"},
        }
        project.run({"nodes": nodes}).exits(1)
        assert project.resume().exits(2).error["type"] == "ResumeError"
        nodes["now"] = {"always_run": True, "run": "echo $$"}
        project.run({"nodes": nodes}).exits(1)
        assert project.resume().exits(1).error["type"] == "NotIdempotentError"
        assert project.marks == ["send", "send"]


@pytest.mark.slow
def test_a_resume_waits_until_the_killed_runners_processes_are_gone(project):
    stubborn = "if switch again; then test ! -e /proc/$(cat $SIDE/marks); else trap '' TERM; mark $$; sleep 1000; fi"
    runner = project.start_run({"nodes": {"a": {"run": stubborn}}})
    wait_for(lambda: project.marks)
    runner.send_signal(signal.SIGKILL)
    runner.wait()
    project.flip("again")
    project.resume().exits(0)


@pytest.mark.parametrize("make", ["mkdir", "touch"])
def test_an_empty_git_above_a_plain_folder_is_no_repository(project, make):
    project.command(make, project.root / ".git").exits(0)
    assert "warning" not in project.run("nodes: {a: {run: mark a}, b: {run: switch up}}").exits(1).err
    project.flip("up")
    project.resume().exits(0)
    assert project.marks == ["a"]

"""`ask` nodes and `sandrun answer`, across processes."""

import json
import shlex

import pytest

from tests.support.agents import calls, fake_claude
from tests.support.project import wait_for

GATE = """
max_attempts: 1
nodes:
  before: {run: mark before; echo the plan}
  gate: {ask: "Is {{ nodes.before.output }} good?"}
  after: {run: [mark, "after:{{ nodes.gate.output.message }}"]}
  apart: {run: mark apart, needs: []}
finally:
  last: {run: mark last}
"""
ITEMS = """
nodes:
  each:
    for_each: [a, b]
    worktree: {merge: true}
    nodes:
      edit: {run: [touch, "{{ item }}"]}
      gate: {ask: "Merge {{ item }}?"}
"""


def answer(project, *arguments, **options):
    return project.sandrun("answer", "last", *arguments, **options)


def asked(ran):
    return [question["node"] for question in ran.exits(3).json["questions"]]


@pytest.mark.slow
def test_a_run_waits_says_how_to_answer_and_goes_on(repo):
    summary = repo.side / "summary"
    ran = repo.run(GATE, env={"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary)}).exits(3)
    (question,) = ran.json["questions"]
    assert (ran.json["status"], ran.error, question["question"]) == ("waiting", None, "Is the plan good?")
    assert sorted(repo.take_marks()) == ["apart", "before"]
    waited, shown = repo.sandrun("wait", "last").exits(3), repo.sandrun("show", "last").exits(0)
    for text in (ran.err, summary.read_text(), waited.err, shown.out):
        assert "Is the plan good?" in text and question["commands"]["approve"] in text
    assert "waiting" in repo.sandrun("runs").out
    assert repo.sandrun("retry", "flow.yaml", "--resume", "--json").exits(3).json["attempt"] == 2

    assert "approve, reject" in answer(repo, "yes").exits(2).err
    for _ in range(2):
        repo.sandrun(*shlex.split(question["commands"]["approve"])[1:], "-m", "{{ 7 * 7 }} $(id)").exits(0)
    assert "already answered" in answer(repo, "reject").exits(2).err
    repo.sandrun("wait", "last").exits(0)
    assert repo.resume().exits(0).json["questions"] == []
    assert repo.marks == ["after:{{ 7 * 7 }} $(id)", "last"]


def test_a_rejection_fails_the_run_and_a_resume_asks_again(project):
    project.run(GATE.replace("max_attempts: 1", "")).exits(3)
    answer(project, "reject", "-m", "Too risky").exits(0)
    error = project.resume().exits(1).error
    assert (error["type"], error["detail"], error["retryable"]) == ("RejectedError", "Too risky", False)
    assert "last" in project.marks
    assert asked(project.resume()) == ["gate"]


def test_a_rejection_stands_while_its_error_branch_waits(project):
    project.run("nodes: {gate: {ask: One, on_error: {branch: {other: {ask: Two}}, then: recover}}}").exits(3)
    answer(project, "reject").exits(0)
    assert asked(project.resume()) == ["other"]
    answer(project, "approve").exits(0)
    assert project.resume().exits(0).output == {"choice": "approve", "message": ""}


@pytest.mark.slow
def test_items_wait_together_in_their_worktrees_and_are_answered_in_any_order(repo):
    ran = repo.run(ITEMS)
    assert sorted(asked(ran)) == ["gate[0]", "gate[1]"]
    assert "--node" in answer(repo, "approve").exits(2).err
    assert "wait for an answer" in repo.sandrun("clean", "--keep", "0").exits(0).out
    for item in ("gate[1]", "gate[0]"):
        answer(repo, "approve", "--node", item).exits(0)
    # A change voids only the answer that is about that tree.
    repo.write("unrelated", "")
    repo.write(next(each["path"] for each in ran.json["worktrees"] if each["node"] == "each[0]") + "/extra", "")
    assert asked(repo.resume("--accept-changes")) == ["gate[0]"]
    assert {"a", "b"} & set(repo.git("ls-files").split()) == {"b"}
    answer(repo, "approve").exits(0)
    repo.resume().exits(0)
    assert {"a", "b", "extra"} < set(repo.git("ls-files").split())


@pytest.mark.slow
def test_of_different_answers_at_once_only_one_is_taken(project):
    project.run("nodes: {gate: {ask: Which, choices: [a, b, c]}}").exits(3)
    started = {choice: project.start("sandrun", "answer", "last", choice) for choice in "abc"}
    codes = {choice: project.finish(process).code for choice, process in started.items()}
    assert sorted(codes.values()) == [0, 2, 2]
    assert codes[project.resume().exits(0).output["choice"]] == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda repo: repo.edit("good?", "safe?"),
        lambda repo: repo.edit("mark before", "mark anew"),
        lambda repo: repo.write("tracked.txt", "changed"),
        lambda repo: repo.commit(),
    ],
    ids=["question", "work", "file", "commit"],
)
def test_an_answer_is_void_after_a_change(repo, change):
    repo.run(GATE).exits(3)
    answer(repo, "approve").exits(0)
    change(repo)
    ran = repo.resume("--accept-changes")
    assert asked(ran) == ["gate"] and "no earlier answer counts" in ran.err
    answer(repo, "approve", "-m", "now").exits(0)
    repo.resume().exits(0)
    assert [mark for mark in repo.marks if mark.startswith("after")] == ["after:now"]


@pytest.mark.slow
def test_an_approval_that_was_taken_up_is_void_too_but_no_call_is_paid_for_again(repo):
    fake_claude(repo, "answer(f'plan {call_number}')")
    workflow = """
        nodes:
          design:
            repeat: {max: 3, until: nodes.gate.output.choice == 'approve'}
            nodes:
              plan: {prompt: Plan, agent: claude}
              gate: {ask: "{{ nodes.plan.output }}", choices: [approve, revise]}
          ship: {run: switch up}
    """
    repo.run(workflow).exits(3)
    answer(repo, "revise").exits(0)
    assert asked(repo.resume()) == ["gate#2"]
    answer(repo, "approve").exits(0)
    repo.resume().exits(1)
    repo.flip("up")
    repo.write("tracked.txt", "changed")
    assert asked(repo.resume()) == ["gate#2"]
    answer(repo, "approve").exits(0)
    repo.resume().exits(0)
    assert len(calls(repo)) == 2


@pytest.mark.parametrize("section", ["", "finally:"])
def test_what_was_shown_is_reused_even_if_it_always_runs(project, section):
    workflow = f"""
        nodes:
          apart: {{run: mark apart, always_run: true}}
          now: {{run: mark now; date +%s%N, always_run: true, needs: []}}
        {section}
          gate: {{ask: "{{{{ nodes.now.output }}}}"}}
    """
    first = project.run(workflow).exits(3).json["questions"]
    assert project.resume().exits(3).json["questions"] == first
    answer(project, "approve").exits(0)
    project.resume().exits(0)
    assert (project.marks.count("now"), project.marks.count("apart")) == (1, 1 if section else 3)


@pytest.mark.slow
def test_no_node_can_answer_in_advance_or_while_it_waits(project):
    project.program("try", 'sandrun answer "$1" approve 2>> "$SIDE/refusals"; mark "$?"')
    project.write("inner.yaml", "nodes: {inner: {run: 'try \"$OUTER\"'}}")
    workflow = """
        env: {OUTER: "{{ run.id }}"}
        nodes:
          early: {run: try "$OUTER"}
          gate: {ask: Go}
          beside: {run: sandrun run inner.yaml, needs: [early], always_run: true}
    """
    run_id = project.run(workflow).exits(3).json["run_id"]
    assert asked(project.sandrun("resume", run_id, "--json")) == ["gate"]
    assert project.marks == ["2"] * 3
    assert (project.side / "refusals").read_text().count("they are for a person") == 3


def test_a_live_or_crashed_run_takes_no_answer(repo):
    process = repo.start_run("nodes: {gate: {ask: Go}, slow: {run: mark slow; await end, needs: []}}")
    wait_for(lambda: repo.marks)
    assert "still running" in answer(repo, "approve").exits(2).err
    process.kill()
    process.wait()
    assert "crashed" in answer(repo, "approve").exits(2).err
    repo.flip("end")
    assert asked(repo.resume()) == ["gate"]


def test_texts_stay_text_and_secrets_in_them_are_masked(project):
    workflow = """
        secrets: [PLAIN]
        inputs: {word: {secret: true}, text: {}}
        nodes:
          gate: {ask: "{{ env.PLAIN }} {{ inputs.word }} {{ inputs.text }}"}
          after: {run: [mark, "{{ nodes.gate.output.message }}"]}
    """
    summary, word = project.side / "summary", ("-i", "word=second-hidden")
    env = {"PLAIN": "first-hidden", "GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary)}
    ran = project.run(workflow, *word, "-i", "text=\x1b[2J\n::error::x\r```\n# Title", env=env).exits(3)
    assert "\x1b" not in ran.err and "\n::error" not in ran.err
    assert "````text\n" in summary.read_text()
    answer(project, "approve", "-m", "first-hidden second-hidden", env=env).exits(0)
    assert "first-hidden" not in project.everything_recorded()
    done = project.resume(*word, env=env).exits(0)
    assert project.marks == ["first-hidden second-hidden"]
    assert (
        "-hidden" not in ran.err + ran.out + done.err + done.out + summary.read_text() + project.everything_recorded()
    )


@pytest.mark.parametrize(
    ("choices", "problem"), [([], "at least one"), (["go", "Go"], "twice"), (["{{ inputs.x }}"], "no template")]
)
def test_choices_that_cannot_be_told_apart_or_typed_are_refused(project, choices, problem):
    assert problem in project.run(f"nodes: {{gate: {{ask: Go, choices: {json.dumps(choices)}}}}}").exits(2).err

import pytest

from tests.support.agents import SIGNAL, calls, fake_claude, one_agent

COUNTING = """
    nodes:
      loop:
        repeat: {max: 3, until: nodes.check.success}
        nodes:
          step:
            env: {SEEN: "{{ iteration.previous.check.stdout.strip() if iteration.previous else 'none' }}"}
            run: [mark, "{{ iteration.number }} after {{ env.SEEN }}"]
          check: {run: wc -l < $SIDE/marks; test $(wc -l < $SIDE/marks) -ge GOAL, on_error: continue}
    output: "{{ nodes.check.output }}"
"""


def test_a_loop_sees_its_last_round_and_ends_when_until_is_true(project):
    assert project.run(COUNTING.replace("GOAL", "3")).exits(0).output == "3"
    assert project.marks == ["1 after none", "2 after 1", "3 after 2"]


def test_reaching_max_fails_and_a_resume_gives_new_rounds(project):
    assert project.run(COUNTING.replace("GOAL", "7")).exits(1).error["type"] == "RepeatLimitError"
    project.resume().exits(1)
    assert project.resume().exits(0).output == "7"
    assert project.marks[2:] == [f"{number} after {number - 1}" for number in range(3, 8)]


def test_on_max_succeed_says_that_it_stopped_there(project):
    node = {"repeat": {"max": 2, "until": False, "on_max": "succeed"}, "value": "{{ iteration.number }}"}
    ran = project.run({"nodes": {"a": node}}).exits(0)
    assert ran.output == 2 and "reached its max of 2 rounds" in ran.err


def test_without_until_the_signal_ends_it_but_not_a_quoted_one(project):
    answers = [f"I will print {SIGNAL}", f"Not yet: `{SIGNAL}`", f"{SIGNAL} is what you want.", f"All done.\n{SIGNAL}"]
    fake_claude(project, f"answer({answers}[call_number - 1])")
    project.run(one_agent(repeat={"max": 9})).exits(0)
    assert len(calls(project)) == 4


def test_an_echoed_signal_never_ends_it(project):
    ran = project.run(one_agent("echo", f"Do it all.\n{SIGNAL}\n", repeat={"max": 2})).exits(1)
    assert "without an agent's completion signal" in ran.error["message"]


def test_patience_ends_a_loop_that_changes_nothing(repo):
    script = 'mark round; if [ "$ROUND" = 2 ]; then echo change >> tracked.txt; fi'
    node = {
        "repeat": {"max": 9, "until": False, "patience": 2},
        "run": script,
        "env": {"ROUND": "{{ iteration.number }}"},
    }
    assert "2 rounds in a row left the git tree unchanged" in repo.run({"nodes": {"a": node}}).exits(1).err
    assert len(repo.marks) == 4


def test_a_resume_goes_on_in_the_round_that_failed(project):
    workflow = """
        nodes:
          loop:
            repeat: {max: 3, until: iteration.number == 3}
            env: {N: "{{ iteration.number }}"}
            nodes:
              setup: {always_run: true, run: mark setup$N}
              work: {run: mark work$N}
              gate: {run: test $N != 2 || switch go}
    """
    project.run(workflow).exits(1)
    project.take_marks()
    project.flip("go")
    project.resume().exits(0)
    assert project.marks == ["setup2", "setup3", "work3"]


def test_a_strategy_stands_outside_the_loop(project):
    node = {"repeat": {"max": 3, "until": False}, "run": "mark round; false", "on_error": {"fallback": "gave up"}}
    assert (project.run({"nodes": {"a": node}}).exits(0).output, project.marks) == ("gave up", ["round"])


def test_a_node_can_continue_its_own_last_round(project):
    fake_claude(project, 'answer("Done.", tokens=100 * call_number, usd=call_number)')
    ran = project.run(
        one_agent(repeat={"max": 3, "until": "iteration.number == 3"}, session={"continue": "ask"})
    ).exits(0)
    resumed = [f"--resume={ran.nodes['ask']['session_id']}" in call["argv"] for call in calls(project)]
    assert resumed == [False, True, True]
    assert ran.json["usage"] == {"input_tokens": 300, "output_tokens": 0, "usd": 3}


@pytest.mark.parametrize("keys", [{"when": False}, {"on_error": "continue", "prompt": "{{ 1 / 0 }}"}])
def test_a_session_that_never_began_cannot_be_continued(project, keys):
    nodes = {"a": {"prompt": "One.", **keys}, "b": {"prompt": "Two.", "session": {"continue": "a"}}}
    assert "no session to carry on" in project.run({"nodes": nodes}, "--agent", "echo").exits(1).err


def test_the_error_says_why_a_signal_did_not_count(project):
    fake_claude(project, "answer('I will print <promise>COMPLETE</promise>')")
    loop = {"repeat": {"max": 1}, **one_agent()}
    assert "completion signal did not count, as" in project.run({"nodes": {"loop": loop}}).exits(1).error["hint"]

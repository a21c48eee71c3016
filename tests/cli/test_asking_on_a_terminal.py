"""Questions that are answered there and then."""

import pytest

from sandrun.cli.answer import parse_answer
from tests.support.project import wait_for
from tests.support.terminal import Terminal

RUN = "exec sandrun run flow.yaml"
GATE = """
nodes:
  gate: {ask: Ship it, choices: [approve, revise]}
  after: {run: [mark, "{{ nodes.gate.output.choice }}:{{ nodes.gate.output.message }}"]}
finally:
  last: {run: mark last}
"""


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        ("GO\r\n", ("go", "")),
        (" go on: be quick ", ("go on", "be quick")),
        ("go once more", ("go", "once more")),
        *((line, None) for line in ("", "g", "gone")),
    ],
)
def test_a_line_is_a_whole_choice_and_then_a_message(line, answer):
    assert parse_answer(line, ("go", "go on")) == answer


def test_one_question_at_a_time_while_other_nodes_go_on(repo):
    workflow = """
        nodes:
          gate: {for_each: [a, b], ask: "Ship {{ item }}", choices: [approve, revise]}
          beside: {run: await go; touch made; mark beside, needs: []}
        output: "{{ nodes.gate.output | map(attribute='message') | join('+') }}"
    """
    repo.write("flow.yaml", workflow)
    terminal = Terminal(repo, RUN)
    terminal.shows("| Ship a", "approve / revise>")
    terminal.type(b"maybe\n")
    terminal.shows("maybe\napprove / revise>")
    terminal.type(b"revi")
    repo.flip("go")
    wait_for(lambda: repo.marks)
    terminal.type(b"se\n")
    assert "Ship b" not in terminal.shows("approve / revise> revise\nmessage")
    terminal.type(b"shorter\napprove typed ahead\n")
    terminal.shows("| Ship b")
    terminal.type(b"approve fine\n")
    assert terminal.ends(0).endswith("shorter+fine")


def test_files_that_change_meanwhile_have_it_asked_again(repo):
    repo.write("flow.yaml", GATE)
    terminal = Terminal(repo, RUN)
    terminal.shows("revise>")
    repo.write("tracked.txt", "changed")
    terminal.type(b"approve first\n")
    wait_for(lambda: terminal.shows("the files have changed (tracked.txt)").count("revise>") == 2)
    terminal.type(b"approve second\n")
    terminal.ends(0)
    assert repo.marks == ["approve:second", "last"]


@pytest.mark.parametrize(("key", "code", "marks"), [(b"\x04", 3, []), (b"\x03", -2, ["last"])])
@pytest.mark.slow
def test_end_of_input_waits_and_ctrl_c_interrupts(repo, key, code, marks):
    repo.write("flow.yaml", GATE)
    terminal = Terminal(repo, RUN)
    terminal.shows("revise>")
    terminal.type(key)
    terminal.ends(code)
    assert repo.take_marks() == marks
    repo.sandrun("answer", "last", "approve").exits(0)
    repo.resume().exits(0)


@pytest.mark.slow
def test_only_its_own_timeout_counts_and_that_leaves_it_waiting(project):
    project.write("flow.yaml", "nodes: {group: {timeout: 4s, nodes: {gate: {ask: Go, timeout: 5s}}}}")
    assert "approve / reject>" in Terminal(project, RUN).ends(3)


@pytest.mark.parametrize("script", [f"{RUN} < /dev/null", f"GITHUB_ACTIONS=true {RUN}", "sandrun retry flow.yaml"])
def test_it_does_not_ask_where_nobody_is_expected(project, script):
    project.write("flow.yaml", GATE)
    assert "revise>" not in Terminal(project, script).ends(3)


@pytest.mark.parametrize("answers_later", [False, True])
def test_edits_during_the_question_are_no_change_of_the_group(repo, answers_later):
    repo.write("flow.yaml", {"nodes": {"group": {"expect": {"changes": False}, "nodes": {"gate": {"ask": "Good?"}}}}})
    terminal = Terminal(repo, RUN)
    terminal.shows("reject>")
    repo.write("tracked.txt", "mine")
    terminal.type(b"approve\n")
    wait_for(lambda: terminal.shows().count("reject>") == 2)
    terminal.type(b"\x04" if answers_later else b"approve\n")
    terminal.ends(3 if answers_later else 0)
    if answers_later:
        repo.sandrun("answer", "last", "approve").exits(0)
        repo.resume().exits(0)


@pytest.mark.parametrize("is_during_the_question", [False, True])
def test_a_write_that_no_node_looked_at_stays_the_groups(repo, is_during_the_question):
    script = f"{'await go; ' * is_during_the_question}echo stray > '{repo.dir}/tracked.txt'; mark wrote"
    nodes = {"stray": {"cwd": str(repo.side), "run": script}, "gate": {"ask": "Good?"}}
    nodes["gate"]["needs"] = [] if is_during_the_question else ["stray"]
    repo.write("flow.yaml", {"nodes": {"group": {"expect": {"changes": False}, "nodes": nodes}}})
    terminal = Terminal(repo, RUN)
    terminal.shows("reject>")
    repo.flip("go")
    wait_for(lambda: repo.marks)
    terminal.type(b"approve\n")
    if is_during_the_question:
        wait_for(lambda: terminal.shows().count("reject>") == 2)
        terminal.type(b"approve\n")
    assert "leave the git tree as it was" in terminal.ends(1)

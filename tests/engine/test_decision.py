"""The rules of a resume, apart from git and the disk."""

import pytest

from sandrun.engine.resuming import decision, definitions
from sandrun.engine.resuming.acts import plainly_acts
from sandrun.engine.resuming.decision import BranchChoice, ChangedFile, OutsideChange, Work
from sandrun.events import FileChange
from sandrun.execution_id import ExecutionId, InWorktree, Item, Round
from sandrun.nodes.command import RunNode


def test_an_execution_has_the_same_key_and_path_as_in_the_first_records():
    own = ExecutionId("run-tests", (Item("5c1b.1", 3), InWorktree(), Round(2)))
    assert (own.key, own.path) == ("run-tests[5c1b.1]@#2", "run-tests[3]#2")
    assert ExecutionId.parse(own.key) == own
    assert ExecutionId("each", (Item("a.1", 10),)).moved("test[2]#3", "each[2]") == "test[10]#3"


def test_a_key_that_a_later_release_adds_counts_only_once_it_is_set():
    class LaterRunNode(RunNode):
        new_key: list[str] = []  # noqa: RUF012

    def data(node):
        return definitions._as_data(node, set())

    assert data(LaterRunNode(run="x")) == data(RunNode(run="x")) != data(LaterRunNode(run="x", new_key=["a"]))


@pytest.mark.parametrize(
    ("now", "reason"),
    [
        ({}, None),
        ({"needs": "2"}, "something before it ran again"),
        ({"needs": "2", "inputs.a": "2"}, "the input a has changed"),
        ({"env.NEW": "1"}, "the variable NEW has changed"),
    ],
)
def test_a_rerun_names_the_nearest_cause(now, reason):
    then = {"needs": "1", "inputs.a": "1"}
    assert decision.why_rerun(then, then | now) == reason


def edit(before, after, added=(), removed=()):
    return FileChange("/repo", "file", "v0", before, after, added, removed)


CHAIN = [edit("v0", "v1", added=(1, 2)), edit("v1", "v2", added=(3,), removed=(9,))]


@pytest.mark.parametrize(
    ("content", "lines", "in_place", "remain"),
    [
        ("v2", None, None, 2),
        ("v1", None, None, 1),
        ("v0", None, None, 0),
        ("new", None, None, 2),
        ("new", {1, 2, 3, 4}, False, 2),
        ("new", {1, 2, 9}, True, 1),
        ("new", {1, 2, 4}, True, 2),
        ("new", {1, 2, 4}, False, 1),
        ("new", {4, 9}, False, 0),
        (None, set(), True, 0),
    ],
)
def test_edits_remain_while_their_lines_do(content, lines, in_place, remain):
    changed = None if lines is None else ChangedFile(frozenset(lines), in_place)
    assert decision.edits_that_remain(CHAIN, content, changed) == remain


def work(key, kind="run", edits=(), **facts):
    return Work(id=ExecutionId.parse(key), path=key, kind=kind, edits=frozenset((f, key) for f in edits), **facts)


def judge(works, **change):
    order = list(dict.fromkeys(each.id.node for each in works))
    acts = [each for each in works if each.is_act]
    change = OutsideChange(files=["f"], **change)
    judgement = decision.judge_change(change, works, acts, lambda a, b: order.index(a) > order.index(b))
    return [each.path for each in judgement.rechecks], [each.from_node for each in judgement.objections]


def test_only_checks_after_the_last_reused_edit_of_an_agent_run_again():
    works = [work("early"), work("edit", "agent", "a"), work("plan", "agent"), work("test"), work("format", edits="b")]
    works += [work("review", "agent", is_gate=True), work("get", "http")]
    assert judge(works) == (["test", "review"], [])
    assert judge(works, foreign=["f"]) == (["test", "review"], ["early"])
    works[1] = work("edit", "agent", "a", is_reused=False)
    assert judge(works, foreign=["f"]) == (["early", "test", "review"], [])


def test_a_later_round_makes_up_for_an_earlier_rounds_check():
    works = [work("edit#1", "agent", "a"), work("test#1"), work("edit#2", "agent", "a"), work("test#2")]
    assert judge(works, foreign=["f"]) == (["test#2"], [])


def test_an_act_objects_only_to_a_check_that_it_followed():
    assert judge([work("test[a]"), work("post[a]", is_act=True)]) == (["test[a]"], ["test"])
    assert judge([work("test[a]"), work("post[b]", is_act=True)]) == (["test[a]"], [])
    assert judge([work("post", is_act=True), work("test")]) == (["test"], [])


def test_edits_that_two_nodes_were_seen_to_make_are_not_guessed_at():
    shared = frozenset([("a", "new")])
    agent, first, second = (
        Work(id=ExecutionId(name), path=name, kind=kind, edits=shared)
        for name, kind in (("docs", "agent"), ("test", "run"), ("format", "run"))
    )
    assert judge([agent, first]) == (["test"], [])
    assert judge([first, second]) == ([], ["test"])


@pytest.mark.parametrize(
    ("now", "left", "choice", "is_wrong"),
    [
        ("main", "main", BranchChoice("b", "main", "fix", True), False),
        ("main", "fix", BranchChoice("b", "main", "fix", True), True),
        ("main", "fix", BranchChoice("b", "main", "fix", False), False),
        ("other", "fix", BranchChoice("b", "main", "fix", False), True),
        ("other", "main", None, True),
        (None, "main", None, False),
    ],
)
def test_the_branch_is_the_one_that_the_run_chose(now, left, choice, is_wrong):
    assert decision.is_on_wrong_branch(now, left, choice) == is_wrong


@pytest.mark.parametrize(
    "script",
    [
        "pytest && git -C app push origin HEAD",
        "url=$(gh pr create --fill)",
        "gh --repo a/b issue comment 1 -b hi",
        "gh api repos/a/b/issues -f title=x",
        "curl -fsS \\\n  -X POST $URL",
        "curl -sd @body $URL",
        "cd pkg; npm publish",
        "python -m twine upload dist/*",
        "docker push app",
    ],
)
def test_commands_that_plainly_act(script):
    assert plainly_acts(script)


@pytest.mark.parametrize(
    "script",
    [
        "pytest  # then git push",
        "git stash push",
        "git push --dry-run",
        "echo 'now run git push'",
        "gh pr view 1 --json title",
        "gh api graphql -f query=x",
        "curl -fsSL $URL | cut -d, -f1",
        "curl -G -d q=x $URL",
        "npm run publish-check",
    ],
)
def test_commands_that_do_not(script):
    assert not plainly_acts(script)

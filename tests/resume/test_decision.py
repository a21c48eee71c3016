"""The rules of a resume, apart from git and the disk."""

import pytest

from sandrun.attempt.preflight import load_checked
from sandrun.engine import definitions, digests
from sandrun.engine.definitions import plainly_acts
from sandrun.execution_id import ExecutionId, InWorktree, Item, Round
from sandrun.git.calls import Hunk
from sandrun.nodes.command import RunNode
from sandrun.resume import decision, lost_work
from sandrun.resume.decision import BranchChoice, Outlasts, Predecessors, Request, ResumeFacts, Work
from sandrun.workflow.options import Overrides


def test_an_execution_has_the_same_key_and_path_as_in_the_first_records():
    own = ExecutionId("run-tests", (Item("5c1b.1", 3), InWorktree(), Round(2)))
    assert (own.key, own.path) == ("run-tests[5c1b.1]@#2", "run-tests[3]#2")
    assert ExecutionId.parse(own.key) == own
    assert ExecutionId("each", (Item("a.1", 10),)).new_path_of("test[2]#3", "each[2]") == "test[10]#3"


def test_a_key_that_a_later_release_adds_counts_only_once_it_is_set():
    class LaterRunNode(RunNode):
        new_key: list[str] = []  # noqa: RUF012

    def data(node):
        return definitions.spec_as_data(node, set())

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
    assert digests.why_rerun(then, then | now) == reason


INSERTED, REPLACED = Hunk(5, [], ["check(user)"]), Hunk(5, ["limit = 1"], ["limit = 2"])


@pytest.mark.parametrize(
    ("edit", "since", "is_there"),
    [
        (INSERTED, Hunk(9, [], ["    check( user )"]), True),
        (INSERTED, Hunk(5, [], ["verify(account)"]), True),
        (INSERTED, Hunk(0, [], ["# A comment"]), False),
        (INSERTED, Hunk(4, ["go(user)"], ["run(user)"]), False),
        (INSERTED, Hunk(1, ["check(user)"], ["check(user)  # It stood here too."]), False),
        (REPLACED, Hunk(5, ["limit = 1"], ["LIMIT = 3"]), True),
        (REPLACED, Hunk(6, ["other = 1"], ["other = 3"]), False),
        (Hunk(5, ["debug()"], []), Hunk(4, ["go()", "debug()"], ["run()"]), True),
    ],
)
def test_an_edit_is_gone_only_if_its_text_is_and_its_place_is_as_before(edit, since, is_there):
    assert lost_work.is_edit_there([edit], [since]) == is_there


WORKFLOW = """
    nodes:
      build: {run: make}
      lint: {run: lint, idempotent: true}
      task:
        for_each: [a, b]
        repeat: {max: 2, until: 'true'}
        nodes:
          edit: {agent: echo, prompt: Go.}
          test: {run: pytest}
      other: {for_each: [c], run: 'true'}
      post: {run: post, idempotent: false}
      aside: {needs: [], run: 'true'}
"""


@pytest.fixture
def nodes(project):
    return load_checked(project.write("flow.yaml", WORKFLOW), Overrides(), is_to_run=False).graph.nodes


def decide(nodes, facts_by_key, **request):
    ids = {key: ExecutionId.parse(key) for key in facts_by_key}
    works = [Work(id=ids[key], path=key, node=nodes[ids[key].node], **facts) for key, facts in facts_by_key.items()]
    verdicts = decision.decide(ResumeFacts(works, nodes), Request(**request))
    assert all(verdict.reason for verdict in verdicts.values())
    return [verdict.action for verdict in verdicts.values()]


@pytest.mark.parametrize(
    ("earlier", "later", "precedes"),
    [
        ("build", "edit[a]#1", True),
        ("edit[a]#1", "test[a]#1", True),
        ("test[a]#1", "edit[a]#2", True),
        ("edit[a]#2", "test[a]#1", False),
        ("edit[a]#1", "test[b]#1", False),
        ("edit[a]#1", "other[c]", True),
        ("build", "aside", False),
    ],
)
def test_an_execution_follows_its_needs_within_its_item_and_the_rounds_before_it(nodes, earlier, later, precedes):
    assert Predecessors(nodes, [ExecutionId.parse(earlier)]).precede(ExecutionId.parse(later)) == precedes


JUDGE = {"files": "changed", "may_have_judged": True}
FINAL = {"outlasts": Outlasts.NEW_INPUTS | Outlasts.NEW_NEEDS}
ACTED = {"has_acted": True, "must_act_once": True}


@pytest.mark.parametrize(
    ("key", "facts", "action"),
    [
        ("build", {}, "reuse"),
        ("build", {"ending": "handled"}, "reuse"),
        ("build", {"ending": "handled", "second_try": "it had failed"}, "run again"),
        ("build", {"ending": "unfinished"}, "run again"),
        ("build", {"new_input": "its definition has changed"}, "run again"),
        ("build", {"always_runs": True}, "run again"),
        ("build", {"is_reached": False}, "run again"),
        ("build", {"is_reached": False, **FINAL}, "reuse"),
        ("build", {"loss": "its edits are gone", **FINAL}, "run again"),
        ("build", {"loss": "its edits are gone", "outlasts": Outlasts.LOST_WORK}, "reuse"),
        ("build", {"is_check": True, "files": "changed"}, "reuse"),
        ("build", {"is_check": True, "stale": "the files have changed"}, "check again"),
        ("build", {"files": "changed"}, "reuse"),
        ("build", JUDGE, "refuse"),
        ("build", {**JUDGE, **FINAL}, "refuse"),
        ("build", {**JUDGE, "outlasts": Outlasts.OUTSIDE_CHANGES}, "reuse"),
        ("build", {**JUDGE, "ending": "handled"}, "reuse"),
        ("lint", JUDGE, "run again"),
        ("post", {**JUDGE, **ACTED}, "reuse"),
        ("post", {"ending": "unfinished", **ACTED}, "refuse"),
        ("post", {"ending": "unfinished", "must_act_once": True}, "run again"),
        ("build", {"folder": "remade"}, "reuse"),
        ("lint", {"folder": "remade"}, "run again"),
        ("lint", {"folder": "removed"}, "reuse"),
        ("lint", {"files": "changed since format 1"}, "refuse"),
    ],
)
def test_the_verdict_on_one_execution(nodes, key, facts, action):
    assert decide(nodes, {key: facts}) == [action]


def test_lost_work_reaches_what_follows_it_unless_that_is_final(nodes):
    works = {"edit[a]#1": {"loss": "gone"}, "test[a]#1": {}, "test[b]#1": {}, "other[c]": FINAL, "post": ACTED}
    assert decide(nodes, works) == ["run again", "run again", "reuse", "reuse", "refuse"]
    assert decide(nodes, works, forces=True)[-1] == "run again"


def test_from_reaches_final_work_and_settles_a_doubt_as_accepting_does(nodes):
    works = {"build": JUDGE, "other[c]": FINAL, "aside": {}}
    assert decide(nodes, works, from_node=nodes["build"]) == ["run again", "run again", "reuse"]
    assert decide(nodes, works, accepts_changes=True) == ["reuse"] * 3


def test_a_guess_from_a_commands_words_only_ever_prevents_a_repeat(nodes):
    works = {"edit[a]#1": {"loss": "gone"}, "other[c]": {"publishes": True}}
    assert decide(nodes, works) == ["run again", "refuse"]
    assert decide(nodes, works, accepts_changes=True) == ["run again", "run again"]


def test_a_finished_worktree_is_set_up_again_only_if_something_must_run_in_it(nodes):
    works = {"lint": {"tree": "one", "folder": "removed"}, "other[c]": {"tree": "one"}}
    assert decide(nodes, works) == ["reuse", "reuse"]
    assert decide(nodes, works, from_node=nodes["other"]) == ["run again", "run again"]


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

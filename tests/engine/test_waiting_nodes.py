"""A node that waits, shown with a kind of node that only these tests add."""

import sys

import pytest

PROGRAM = """
import pytest
from sandrun.__main__ import main
from sandrun.nodes.leaf import Action, LeafNode, Waiting
from sandrun.nodes.registry import CLASS_BY_KEY


class HoldNode(LeafNode):
    kind = "hold"

    hold: str

    def templates(self):
        return {"hold": self.hold}

    def prepare(self, context):
        name = context.render.text(self.hold, "hold")

        async def perform(_):
            if not (ANSWERS / name).exists():
                raise Waiting
            return name

        return Action({"hold": name}, perform)


CLASS_BY_KEY["hold"] = "__main__.HoldNode"
main()
"""


def with_hold(project, tmp_path, workflow):
    """Returns a function that makes the next attempt, after giving those answers."""
    (answers := tmp_path / "answers").mkdir()
    program = f"import pathlib\nANSWERS = pathlib.Path({str(answers)!r})\n{PROGRAM}"
    project.write("flow.yaml", workflow)

    def attempt(*given):
        for name in given:
            (answers / name).touch()
        return project.command(sys.executable, "-c", program, "run", "flow.yaml", "--resume", "--json")

    return attempt


@pytest.mark.slow
def test_a_wait_holds_its_followers_loops_and_finally_while_all_else_goes_on(project, tmp_path):
    attempt = with_hold(
        project,
        tmp_path,
        """
        nodes:
          each:
            for_each: [a, b]
            max_parallel: 1
            on_error: continue
            repeat: {max: 2, until: iteration.number == 2}
            nodes:
              before: {run: [mark, "before-{{ item }}{{ iteration.number }}"]}
              gate: {hold: "{{ item }}{{ iteration.number }}"}
            finally:
              tidy: {run: [mark, "tidy-{{ item }}{{ iteration.number }}"]}
          follower: {run: mark follower}
          apart: {run: mark apart, needs: []}
        finally:
          last: {run: mark last}
        """,
    )
    ran = attempt("b1")
    assert (ran.json["status"], ran.error) == ("waiting", None)
    assert [ran.statuses[name] for name in ("each", "follower", "apart", "last")] == [
        *("waiting", "pending", "succeeded", "pending")
    ]
    assert sorted(project.take_marks()) == ["apart", "before-a1", "before-b1", "before-b2", "tidy-b1"]
    attempt("a1", "a2", "b2").exits(0)
    assert project.take_marks() == ["tidy-a1", "before-a2", "tidy-a2", "tidy-b2", "follower", "last"]


@pytest.mark.slow
def test_a_worktree_is_neither_merged_nor_removed_while_it_waits(repo, tmp_path):
    attempt = with_hold(
        repo,
        tmp_path,
        """
        nodes:
          work:
            worktree: {merge: true}
            nodes:
              edit: {run: mark edit; touch new.txt}
              gate: {hold: go}
        """,
    )
    assert attempt().json["status"] == "waiting"
    assert "new.txt" not in repo.git("log", "--all", "--name-only")
    attempt("go").exits(0)
    assert "new.txt" in repo.git("ls-files")
    assert repo.take_marks() == ["edit"]


@pytest.mark.slow
def test_an_error_branch_and_finally_can_wait_but_a_failure_beats_a_wait(project, tmp_path):
    attempt = with_hold(
        project,
        tmp_path,
        """
        nodes:
          shaky: {fail: broken, on_error: {branch: {backup: {hold: rescue}}, then: recover}}
          other: {run: test -e ok, needs: []}
        finally:
          last: {hold: end}
        """,
    )
    assert attempt().json["status"] == "failed"
    project.write("ok", "")
    assert attempt().statuses["shaky"] == "waiting"
    ran = attempt("rescue")
    assert (ran.json["status"], ran.statuses["last"]) == ("waiting", "waiting")
    attempt("end").exits(0)

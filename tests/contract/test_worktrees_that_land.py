"""The real CLIs in a worktree that is to land."""

import json

import pytest

from tests.support.repository import files_on, text_on


@pytest.mark.parametrize("cli", ["claude"], indirect=True)
def test_a_conflict_is_resolved_in_the_next_round_under_the_default_permissions(cli, repo):
    repo.write("gone.txt", "original\n")
    repo.commit()
    users_commit = f"cd {repo.dir}; echo mine > tracked.txt; rm gone.txt; git commit -qam 'My change'"
    repo.program("user-commits-once", f'switch once || {{ touch "$SIDE/once"; {users_commit}; }}')

    def edit(file, old, new):
        change = {"file_path": file, "old_string": old, "new_string": new}
        return [{"tool": ["Read", {"file_path": file}]}, {"tool": ["Edit", change]}]

    first = [*edit("tracked.txt", "original", "its"), *edit("gone.txt", "original", "its"), {"text": "Done."}]
    second = [
        {"tool": ["Read", {"file_path": "tracked.txt"}]},
        cli.write_turn("tracked.txt", "mine and its"),
        cli.shell_turn("touch gone.txt"),
        {"text": "Resolved."},
    ]
    work = {"prompt": "Change it.", "check": "user-commits-once", "repeat": {"max": 2}, "worktree": {"merge": True}}
    ran = cli.run(first + second, {"nodes": {"work": work}}).exits(0)
    briefing, after_reading = cli.requests[len(first) :][:2]
    assert all(told in briefing for told in ("Merge conflict in tracked.txt", "gone.txt deleted in main", "My change"))
    assert "<<<<<<<" in json.dumps(json.loads(after_reading)["messages"]) and "denied" not in ran.err
    assert [text_on(repo, "main", name) for name in ("tracked.txt", "gone.txt")] == ["mine and its\n", "its\n"]


@pytest.mark.parametrize("cli", ["pi", "pi-1"], indirect=True)
@pytest.mark.parametrize("tool", ["write", "shell"])
def test_a_write_to_the_checkout_from_a_worktree_is_caught(cli, repo, tool):
    file = repo.dir / "tracked.txt"
    stray = cli.write_turn(file, "stray") if tool == "write" else cli.shell_turn(f"echo stray > {file}")
    work = {"prompt": "Change it.", "worktree": {"merge": True}, **({"permissions": "full"} if tool == "shell" else {})}
    ran = cli.run([cli.write_turn("new.txt", "work"), stray, {"text": "Done."}], {"nodes": {"work": work}}).exits(1)
    assert "changed tracked.txt in your checkout" in ran.error["message"]
    assert (file.read_text(), files_on(repo, "main")) == ("stray\n", ["tracked.txt"])

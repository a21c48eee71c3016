"""Each node that edits leaves a diff of its own changes in its log folder."""

import json

from tests.support.agents import fake_claude


def diffs(project):
    files = sorted(project.run_folders[0].glob("attempt-*/*/changes.diff"))
    return {file.parent.name.partition("-")[2]: file.read_text() for file in files}


def test_each_round_has_only_its_own_lines_whether_or_not_it_commits(repo):
    repo.write("list.txt", "first\n")
    repo.git("add", "list.txt")
    repo.git("commit", "-qm", "A list")
    workflow = """
        nodes:
          add:
            repeat: {max: 2, until: iteration.number == 2}
            run: [sh, -c, 'echo "line $0" >> list.txt', "{{ iteration.number }}"]
          look: {run: echo made > untracked.txt}
          last: {run: echo last >> list.txt; git commit -qam Done}
    """
    repo.run(workflow).exits(0)
    heading = "diff --git a/list.txt b/list.txt\n--- a/list.txt\n+++ b/list.txt\n"
    assert diffs(repo) == {
        "add#1": f"{heading}@@ -1 +1,2 @@\n first\n+line 1\n",
        "add#2": f"{heading}@@ -1,2 +1,3 @@\n first\n line 1\n+line 2\n",
        "last": f"{heading}@@ -1,3 +1,4 @@\n first\n line 1\n line 2\n+last\n",
    }


def test_it_shows_no_secret_and_no_text_that_git_does_not_hold_in_the_clear(repo):
    repo.write(".gitattributes", "vault.txt filter=sealed\n")
    repo.git("config", "filter.sealed.clean", "base64")
    repo.write("notes.txt", "API_KEY=q8Zr2mX7vK4pW3n\n")
    repo.write("tracked.txt", "the user's edit\n")
    key = "first-half-of-the-key\nsecond-half-of-the-key"
    texts = {"key.pem": key, "vault.txt": "sealed-text", "image": "\0", "odd\nname": "diff --git a/1 b/1\n"}
    script = f"""
        for name, text in {{**{json.dumps(texts)}, "notes.txt": "more", "tracked.txt": "more"}}.items():
            with open(name, "a") as file:
                file.write(text)
        answer("Done.")
    """
    fake_claude(repo, script)
    repo.run("{secrets: [PEM], nodes: {edit: {agent: claude, prompt: Go}}}", env={"PEM": key}).exits(0)
    diff = diffs(repo)["edit"]
    assert not any(text in diff for text in ("half-of-the-key", "sealed-text", "q8Zr2mX7vK4pW3n", "\0"))
    assert "+***[secret:PEM]" in diff
    assert all(text in diff for text in ("it holds a secret", "binary", " the user's edit\n+more"))
    assert '+++ "b/odd\\nname"\n@@ -0,0 +1 @@\n+diff --git a/1 b/1\n' in diff


def test_the_diff_of_a_worktree_applies_to_the_checkout(repo):
    repo.run("nodes: {edit: {worktree: {branch: side}, run: echo new > new.txt; rm tracked.txt}}").exits(0)
    repo.git("apply", repo.write("../side/patch", diffs(repo)["edit"]))
    assert (repo.dir / "new.txt").read_text() == "new\n" and not (repo.dir / "tracked.txt").exists()


def test_it_does_not_follow_a_link_out_of_the_tree(repo):
    repo.write("folder/file", "ours\n")
    repo.git("add", "folder")
    repo.git("commit", "-qm", "A folder")
    repo.write("../side/file", "from-outside\n")
    repo.run("""nodes: {edit: {run: 'rm -r folder; ln -s "$SIDE" folder'}}""").exits(0)
    assert "folder/file" in diffs(repo)["edit"] and "from-outside" not in diffs(repo)["edit"]

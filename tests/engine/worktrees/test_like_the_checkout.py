"""Submodules, hooks, filters, signing and remote branches work in a worktree as they do in the checkout."""

import pytest

from tests.support.repository import files_on, hook, in_worktree, kept_files, needs, status, worktree_folders


@pytest.fixture(params=[False, True], ids=["host", "sandbox"])
def sandbox(request):
    if request.param:
        request.getfixturevalue("bubblewrap")
    return request.param


class TestSubmodules:
    @pytest.fixture(autouse=True)
    def nested_submodules_with_no_origin(self, repo):
        script = """
            git() { command git -c protocol.file.allow=always "$@"; }
            for name in lib deep; do
                git init -q "$SIDE/$name"; echo $name > "$SIDE/$name/code"
                git -C "$SIDE/$name" add .; git -C "$SIDE/$name" commit -qm code
            done
            git -C "$SIDE/lib" submodule add -q ../deep deep; git -C "$SIDE/lib" commit -qm deep
            git submodule add -q "$SIDE/lib" lib; git submodule update -q --init --recursive; git commit -qm lib
            rm -rf "$SIDE/lib" "$SIDE/deep"
        """
        repo.shell(f"set -e; {script}").exits(0)

    @pytest.mark.slow
    def test_they_are_filled_and_new_files_in_them_are_kept(self, repo, sandbox):
        script = "cat lib/code lib/deep/code; git status --short; echo new | tee a lib/deep/new >&2"
        assert repo.run(in_worktree(script, sandbox=sandbox)).exits(0).output == "lib\ndeep"
        assert (kept_files(repo), worktree_folders(repo), status(repo)) == ({"lib/deep/new": "new\n"}, [], "")

    @pytest.mark.slow
    def test_a_file_in_one_that_is_left_empty_is_kept(self, repo):
        repo.git("submodule", "deinit", "--quiet", "lib")
        assert repo.run(in_worktree("ls -A lib; echo new > lib/new")).exits(0).output == ""
        assert kept_files(repo) == {"lib/new": "new\n"}

    @pytest.mark.slow
    def test_an_edit_stops_the_merge_until_it_is_committed(self, repo):
        error = repo.run(in_worktree("echo edited > lib/code; touch a")).exits(1).error
        assert "would leave out the changes to lib/code" in error["message"]
        assert "uncommitted changes" in repo.sandrun("clean", "--keep", "0").exits(0).out
        repo.git("-C", f"{error['worktree']}/lib", "commit", "-qam", "edit")
        repo.resume().exits(0)
        assert ((repo.dir / "lib/code").read_text(), status(repo), worktree_folders(repo)) == ("edited\n", "", [])

    @pytest.mark.slow
    def test_commits_reach_the_checkout_through_an_outer_worktree(self, repo):
        script = "git submodule update; cd lib/deep; echo edited > code; git commit -qam a; cd ..; git commit -qam b"
        repo.run({"worktree": {"merge": True}, **in_worktree(script)}).exits(0)
        assert ((repo.dir / "lib/deep/code").read_text(), status(repo), worktree_folders(repo)) == ("edited\n", "", [])

    @pytest.mark.slow
    def test_a_sandbox_cannot_change_their_config(self, repo, bubblewrap):
        assert repo.run(in_worktree("git -C lib config a.b c || echo refused", sandbox=True)).output == "refused"


HOOKS = {
    "ignored": "to=.husky/_; mkdir -p $to; echo '*' > $to/.gitignore; mv $HOOK $to; git config core.hooksPath $to",
    "beside": "mkdir ../hooks; mv $HOOK ../hooks; git config core.hooksPath ../hooks",
    "in-git": "mv $HOOK .git/hooks; git config core.hooksPath .git/hooks",
    "global": "mkdir ~/hooks; mv $HOOK ~/hooks; git config --global core.hooksPath '~/hooks'",
    "linked": "mv $HOOK lint; ln -s ../../lint .git/hooks/pre-commit",
}


@pytest.mark.parametrize("place", HOOKS)
def test_hooks_judge_the_nodes_commits_and_sandruns(repo, place, sandbox):
    file = hook(repo, "pre-commit", "echo lint says no >&2; exit 1", repo.side)
    repo.shell(f"set -e; {HOOKS[place]}", env={"HOOK": str(file)}).exits(0)
    script = "touch a; git add a; if git commit -qm a; then exit 9; fi"
    error = repo.run(in_worktree(script, sandbox=sandbox)).exits(1).error
    assert (error["type"], error["detail"]) == ("GitError", "lint says no")


def test_a_repository_that_a_node_makes_does_not_get_the_hooks(repo):
    hook(repo, "pre-commit", "exit 1", "../hooks")
    repo.git("config", "core.hooksPath", "../hooks")
    repo.run(in_worktree('git init -q "$SIDE/new"; git -C "$SIDE/new" commit --allow-empty -m a')).exits(0)


@needs("git-lfs")
@pytest.mark.slow
def test_lfs(repo, sandbox):
    repo.shell("git lfs install && git lfs track '*.bin' && echo old > a.bin").exits(0)
    repo.commit()
    ran = repo.run(in_worktree("cat a.bin; echo new | tee a.bin > b.bin", sandbox=sandbox)).exits(0)
    assert (ran.output, (repo.dir / "b.bin").read_text(), status(repo)) == ("old", "new\n", "")
    assert "oid sha256" in repo.git("show", "main:b.bin") and "warning" not in ran.err


@pytest.mark.slow
@needs("git-crypt")
def test_git_crypt(repo, sandbox):
    repo.write(".gitattributes", "*.key filter=git-crypt diff=git-crypt\n")
    repo.shell("git-crypt init && echo old > a.key").exits(0)
    repo.commit()
    assert repo.run(in_worktree("cat a.key; echo new > b.key", sandbox=sandbox)).exits(0).output == "old"
    assert ((repo.dir / "b.key").read_text(), status(repo), worktree_folders(repo)) == ("new\n", "", [])
    assert repo.git("cat-file", "blob", "main:b.key").startswith("\0GITCRYPT")


KEYS = {
    "ssh": """
        mkdir ~/keys; ssh-keygen -q -t ed25519 -N '' -f ~/keys/key; echo "* $(cat ~/keys/key.pub)" > ~/signers
        git config gpg.format ssh; git config user.signingKey ~/keys/key
        git config gpg.ssh.allowedSignersFile ~/signers
    """,
    "gpg": """
        mkdir -m 700 ~/keys; gpg -q --batch --passphrase '' --quick-generate-key tests@example.invalid ed25519
        gpgconf --kill gpg-agent; git config user.signingKey tests@example.invalid
    """,
}


@needs("ssh-keygen", "gpg")
@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.slow
def test_every_commit_is_signed_though_the_sandbox_never_sees_the_key(repo, bubblewrap, kind):
    repo.env["GNUPGHOME"] = str(repo.root / "user/keys")
    repo.shell(f"set -e; {KEYS[kind]}\ngit config commit.gpgSign true").exits(0)
    hook(repo, "pre-commit", "test ! -e ~/keys")
    own = "touch a; git add a; git commit -qm own --author 'Ann <a@example.invalid>' --date '2020-02-03 04:05 +0100'"
    nodes = {
        "boxed": {"run": f"test ! -e ~/keys; {own}; touch b", "sandbox": True},
        "meanwhile": {"run": f"git -C {repo.dir} commit -qnm mine --allow-empty"},
    }
    ran = repo.run({"worktree": {"merge": True}, "nodes": nodes}).exits(0)
    assert repo.git("log", "--topo-order", "--format=%G?").split() == ["G", "G", "G", "G", "N"]
    first = ran.json["worktrees"][0]["commits"][0]
    assert repo.git("log", "-1", "--format=%s %an %ai", first) == "own Ann 2020-02-03 04:05:00 +0100\n"
    assert (files_on(repo, "main"), worktree_folders(repo)) == (["a", "b", "tracked.txt"], [])


def test_a_branch_that_only_a_remote_has_is_continued_and_tracked(repo):
    script = "git switch -qc fix; touch earlier; git add .; git commit -qm earlier; git switch -q main"
    repo.shell(f"{script}; git clone -q --bare . $SIDE/r; git remote add -f origin $SIDE/r; git branch -D fix").exits(0)
    ran = repo.run(in_worktree("touch later", {"branch": "fix"})).exits(0)
    assert ran.json["worktrees"][0]["commits"] == repo.git("rev-list", "fix@{upstream}..fix").split()
    assert files_on(repo, "fix") == ["earlier", "later", "tracked.txt"]


def test_uncommitted_changes_that_are_left_out_are_named_once(repo):
    for name in ("tracked.txt", "new.txt", ".env"):
        repo.write(name, "mine")
    repo.write("other.yaml", in_worktree("true", {"copy": ".env"}, for_each=[1, 2]))
    log = repo.shell("sandrun run other.yaml 2> run.log >&2 && cat run.log").exits(0).out
    assert log.count("leaves out") == 1 and f"{repo.dir}: tracked.txt, new.txt\n" in log

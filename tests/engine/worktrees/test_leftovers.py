"""Removing a worktree deletes only caches and unedited copies."""

import os

import pytest

from tests.support.repository import in_worktree, kept_files, kept_folder, worktree_folders


@pytest.fixture(autouse=True)
def ignored(repo):
    repo.write(".gitignore", "flow.yaml\nlib/\ndata\nlink*\nnode_modules\n*.pyc\ntarget\n")
    repo.commit()


def test_ignored_work_is_kept_until_the_run_is_removed(repo):
    for name in ("edited", "unedited"):
        repo.write(f"data/{name}", "old\n")
    script = """
        mkdir -p web/lib/node_modules target; echo new | tee web/lib/api.ts data/new >> data/edited
        touch a web/lib/node_modules/x web/lib/x.pyc target/{CACHEDIR.TAG,program}
    """
    err = repo.run(in_worktree(script, {"merge": True, "copy": "data"})).exits(0).err
    folder = kept_folder(repo)
    assert "web/lib/api.ts" in err and str(folder) in err.splitlines()[-1]
    assert str(folder) in repo.sandrun("show", "last").out and str(folder) in repo.sandrun("clean").out
    assert kept_files(repo) == {"web/lib/api.ts": "new\n", "data/new": "new\n", "data/edited": "old\nnew\n"}
    assert "Removed 1 run" in repo.sandrun("clean", "--keep", "0").exits(0).out and not folder.parent.exists()


def test_clean_saves_the_ignored_work_of_a_failed_worktree(repo):
    repo.run(in_worktree("mkdir lib; echo new > lib/a; false")).exits(1)
    assert "Kept until run" in repo.sandrun("clean").exits(0).out
    assert (kept_files(repo), worktree_folders(repo)) == ({"lib/a": "new\n"}, [])


def test_no_copied_link_leads_back_to_the_checkout(repo):
    repo.write("lib/own", "old\n")
    (repo.side / "outside").write_text("old\n")
    links = 'ln -s lib link; ln -s "$SIDE/outside" link2; mkdir data; ln -s "$PWD"/{tracked.txt,lib/own} data'
    repo.shell(links).exits(0)
    script = "for file in link/own link2 data/own data/tracked.txt; do echo new >> $file; done"
    repo.run(in_worktree(script, {"branch": "work", "copy": ["link*", "data"]})).exits(0)
    assert repo.shell('cat lib/own "$SIDE/outside" tracked.txt').out == "old\nold\noriginal\n"
    assert repo.git("show", "work:tracked.txt") == "original\nnew\n"
    assert kept_files(repo) == dict.fromkeys(["link/own", "link2", "data/own"], "old\nnew\n")


def test_folders_that_are_unreadable_or_read_only_do_not_stop_a_worktree(repo):
    repo.shell("mkdir -p mine/database vendor; touch vendor/lib; chmod 0 mine/database; chmod 555 vendor").exits(0)
    repo.write("mine/flow.yaml", "nodes: {work: {run: test -e vendor/lib, worktree: {copy: vendor}}}")
    without_roots_rights = ("unshare", "--user") if os.geteuid() == 0 else ()
    repo.command(*without_roots_rights, "sandrun", "run", "mine/flow.yaml").exits(0)
    assert worktree_folders(repo) == []

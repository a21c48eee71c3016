"""Questions that tests ask of a project's git repository."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support.agents import fake_claude


def with_reftable(project):
    if not (git := os.environ.get("SANDRUN_TEST_NEWER_GIT")):
        pytest.skip("$SANDRUN_TEST_NEWER_GIT names no git; .ci/run installs one and sets it")
    project.env["PATH"] = os.pathsep.join([os.path.dirname(git), project.env["PATH"]])
    project.env["GIT_DEFAULT_REF_FORMAT"] = "reftable"
    project.init_git()
    assert (project.dir / ".git/reftable").is_dir()
    return project


def branches(repo):
    return repo.git("for-each-ref", "--format=%(refname:short)", "refs/heads").split()


def worktree_folders(repo):
    """All but the checkout itself."""
    lines = repo.git("worktree", "list", "--porcelain").splitlines()
    return [Path(line.removeprefix("worktree ")) for line in lines if line.startswith("worktree ")][1:]


def files_on(repo, branch):
    return sorted(set(repo.git("ls-tree", "-r", "-z", "--name-only", branch).split("\0")) - {"", ".gitignore"})


def kept_folder(repo):
    (folder,) = repo.home.glob("worktrees/*/*.kept")
    return folder


def kept_files(repo):
    """What was saved from the one worktree that was removed."""
    folder = kept_folder(repo)
    return {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*") if file.is_file()}


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"{', '.join(missing)} is not installed")


def status(repo):
    return repo.git("status", "--porcelain")


def hook(repo, name, script, folder=".git/hooks"):
    path = repo.write(f"{folder}/{name}", f"#!/usr/bin/env bash\n{script}\n")
    path.chmod(0o755)
    return path


def in_worktree(script, worktree=None, **keys):
    return {"nodes": {"work": {"run": script, "worktree": {"merge": True} if worktree is None else worktree, **keys}}}


def shell_agent(repo, script):
    """A `claude` that runs a bash script as its one tool call, and answers with what that prints.

    The script gets the prompt as $PROMPT, its first word as $TASK, and the number of the call for that task as $CALL.
    """
    fake_claude(
        repo,
        f"""
        import subprocess
        script, task = {script!r}, prompt.split()[0]
        earlier = [json.loads(line)["prompt"].split()[0] for line in open(os.environ["SIDE"] + "/calls")]
        assistant({{"type": "tool_use", "name": "Bash", "input": {{"command": script}}}})
        env = dict(os.environ, PROMPT=prompt, TASK=task, CALL=str(earlier.count(task)))
        answer(subprocess.run(["bash", "-c", script], env=env, stdout=subprocess.PIPE, text=True).stdout or "Done.")
        """,
    )


def meanwhile(repo, script):
    """A command for a `shell_agent`: during its first call, the user commits what this script does in the checkout."""
    commit = "git add -A; git commit -qm 'Work of the user'"
    repo.program("user", f"set -e; cd {shlex.quote(str(repo.dir))}; {script}; {commit}")
    return "test $CALL = 1 && user >&2"


def agent_node(**keys):
    return {"agent": "claude", "prompt": "work", **keys}


def only_node(**keys):
    return {"nodes": {"work": agent_node(**keys)}}


def commit_files(repo, files):
    for name, text in files.items():
        repo.write(name, text)
    repo.commit()


def text_on(repo, branch, path):
    return repo.git("show", f"{branch}:{path}")

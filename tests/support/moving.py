"""A second machine: a fresh clone at another path, with an empty store."""

import copy
import shutil

from tests.support.project import Project


def elsewhere(project: Project, *clone_flags, name="the other one"):
    """It shares the programs, the marks and the switches. With no repository to clone, its folder is empty."""
    other = copy.copy(project)
    other.dir, other.home = project.root / name / "deep/clone", project.root / name / "store"
    other.env = {**project.env, "SANDRUN_HOME": str(other.home)}
    other.dir.mkdir(parents=True)
    if (origin := project.side / "origin").exists():
        project.git("clone", "--quiet", *clone_flags, origin.as_uri(), other.dir)
    if (project.dir / "flow.yaml").exists():
        shutil.copy(project.dir / "flow.yaml", other.dir)
    return other


def publish(repo):
    repo.shell('git clone -q --bare . "$SIDE/origin" && git remote add origin "$SIDE/origin" && git fetch -q').exits(0)


def export(project):
    project.sandrun("export", "last", "-o", archive := project.side / "run.zip").exits(0)
    return archive


def move(project, *clone_flags):
    """The first machine is gone afterwards."""
    archive, other = export(project), elsewhere(project, *clone_flags)
    for folder in (project.dir, project.home):
        folder.rename(f"{folder}.gone")
    other.sandrun("import", archive).exits(0)
    other.take_marks()
    return other


def snapshot(project):
    """All of its checkout, git's data included, and of its store."""
    paths = project.home.parent.rglob("*")
    return {path: path.is_file() and path.read_bytes() for path in paths if path.name != "claim.lock"}

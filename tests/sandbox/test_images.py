"""Building images, resting on them in a resume, and cleaning up containers and images."""

import uuid

import pytest

from sandrun.sandbox.containers.builds import content_digest
from tests.support.containers import ENGINE, IMAGE
from tests.support.engines import containers_of, images_of, kill_with_keepers
from tests.support.project import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def built(project, engine):
    """A `sandbox` whose image holds the file box/note as /note."""
    project.write("box/Containerfile", f"FROM {IMAGE}\nCOPY note /note\n")
    project.write("box/note", f"first {uuid.uuid4()}")
    yield {"type": ENGINE, "build": "box"}
    project.sandrun("clean", "--keep", "0")


def test_an_image_is_built_once_for_each_content(project, built):
    script = "cut -d' ' -f1 /note; ! (echo >> box/Containerfile) 2>/dev/null"
    workflow = {"sandbox": built, "nodes": {"a": {"run": script, "for_each": [1, 2, 3]}}}

    def builds_and_output():
        ran = project.run(workflow).exits(0)
        return ran.err.count("building the image"), ran.output[0]

    assert builds_and_output() == (1, "first")
    project.write("box/unused", "changed")
    assert builds_and_output() == (0, "first")
    project.write("box/note", f"second {uuid.uuid4()}")
    assert builds_and_output() == (1, "second")


def test_the_docker_client_builds_and_cleans(project, docker, built):
    node = {"run": "cut -d' ' -f1 /note", "sandbox": {**built, "type": "docker"}}
    assert project.run({"nodes": {"a": node}}).exits(0).output == "first"
    assert "Removed 1 image" in project.sandrun("clean", "--keep", "0").exits(0).out
    assert not images_of(project)


def test_a_failed_build_names_its_cause(project, built):
    project.write("box/Containerfile", f"FROM {IMAGE}\nCOPY absent /\n")
    error = project.run({"sandbox": built, "nodes": {"a": {"run": "true"}}}).exits(1).error
    assert error["type"] == "SandboxError" and "could not be built" in error["message"] and "absent" in error["detail"]


@pytest.mark.parametrize("worktree", [False, True])
def test_a_resumed_node_depends_on_its_images_id(repo, built, worktree):
    repo.write(".git/info/exclude", "box\n")
    inner = {"run": 'cut -d" " -f1 /note >> "$SANDRUN_ARTIFACTS/seen"', "sandbox": built, "idempotent": True}
    nodes = {"host": {"run": "mark host"}, "group": {"worktree": worktree, "nodes": {"inner": inner}}}
    repo.run({"max_attempts": 5, "nodes": {**nodes, "last": {"run": "switch go"}}}).exits(1)
    repo.resume().exits(1)
    repo.write("box/note", f"second {uuid.uuid4()}")
    repo.flip("go")
    ran = repo.resume().exits(0)
    (seen,) = repo.home.glob("artifacts/*/seen")
    expected = ["first"] if worktree else ["first", "second"]  # A finished worktree is final.
    assert (seen.read_text().split(), repo.marks) == (expected, ["host"])
    assert worktree or "the image of `inner` has changed" in ran.err


def test_a_resume_without_the_image_is_refused_and_loses_nothing(project, engine):
    name = f"localhost/test-{uuid.uuid4()}"
    project.command(ENGINE, "tag", IMAGE, name).exits(0)
    nodes = {"a": {"run": "true", "sandbox": {**engine, "image": name}}, "b": {"run": "switch go"}}
    project.run({"nodes": nodes}).exits(1)
    project.command(ENGINE, "rmi", name).exits(0)
    assert f"has no image {name}" in project.resume().exits(2).err
    project.edit(name, IMAGE)
    project.flip("go")
    assert project.resume().exits(0).nodes["a"]["reused"]


def test_a_case_builds_only_for_a_real_node_and_only_once(project, built):
    project.write("flow.yaml", {"sandbox": built, "nodes": {"a": {"run": "cut -d' ' -f1 /note"}}})
    stubbed, real = {"stubs": {"a": "x"}, "expect": {"output": "x"}}, {"real": ["a"], "expect": {"output": "first"}}
    project.write("flow.test.yaml", {"cases": {"stubbed": stubbed}})
    project.sandrun("test", "flow.test.yaml").exits(0)
    assert not images_of(project)
    project.write("flow.test.yaml", {"cases": {"stubbed": stubbed, "real": real, "again": dict(real)}})
    project.sandrun("test", "flow.test.yaml").exits(0)
    assert len(images_of(project)) == 1


def test_an_exported_run_resumes_with_the_same_image_and_needs_no_bubblewrap(repo, engine):
    repo.program("bwrap", "exit 1")
    nodes = {"a": {"run": "touch made", "sandbox": engine}, "b": {"run": "switch go"}}
    repo.run({"worktree": True, "nodes": nodes}).exits(1)
    archive, other = repo.side / "run.tar.gz", {"SANDRUN_HOME": str(repo.root / "other")}
    repo.sandrun("export", "last", "-o", archive).exits(0)
    repo.git("clone", "--quiet", repo.dir, clone := repo.root / "clone")
    (clone / "flow.yaml").write_text((repo.dir / "flow.yaml").read_text())
    repo.sandrun("import", archive, cwd=clone, env=other).exits(0)
    repo.flip("go")
    assert repo.resume(cwd=clone, env=other).exits(0).nodes["a"]["reused"]


def test_clean_removes_only_what_this_store_has_left(project, built):
    other = {"SANDRUN_HOME": str(project.root / "other")}
    script = 'touch "ready-$NAME"; until test -e go; do sleep 0.1; done'
    project.write("flow.yaml", {"sandbox": built, "nodes": {"a": {"run": script, "env": {"NAME": "{{ env.NAME }}"}}}})

    def start(name, **env):
        running = project.start("sandrun", "run", "flow.yaml", env={"NAME": name, **env})
        wait_for((project.dir / f"ready-{name}").exists)
        return running

    live = start("live")
    (of_live,), (image,) = containers_of(project), images_of(project)
    kill_with_keepers(start("dead"))
    kill_with_keepers(start("other", **other))
    users = project.command(ENGINE, "create", f"--name=sandrun-{uuid.uuid4()}", IMAGE, "true").exits(0).out.strip()
    assert "Would remove 1 container" in project.sandrun("clean", "--dry-run").exits(0).out
    assert "Removed 1 container" in project.sandrun("clean", "--keep", "0").exits(0).out
    assert (containers_of(project), images_of(project)) == ([of_live], {image})
    assert len(containers_of(project, project.root / "other")) == 1
    (project.dir / "go").touch()
    project.finish(live).exits(0)
    assert "image" not in project.sandrun("clean").exits(0).out
    assert f"Removed 1 image: {image}" in project.sandrun("clean", "--keep", "0").exits(0).out
    assert (len(images_of(project)), len(images_of(project, project.root / "other"))) == (0, 1)
    project.sandrun("clean", "--keep", "0", env=other).exits(0)
    project.command(ENGINE, "rm", users).exits(0)
    project.command(ENGINE, "image", "inspect", IMAGE).exits(0)


@pytest.mark.parametrize(
    ("line", "counts"),
    [
        ("RUN cat a/file", False),
        ("COPY other /x", False),
        ("COPY --from=stage a /x", False),
        ("copy --chown=1 other \\\n  a /x/", True),
        ("COPY ./a/f* /x/", True),
        ("ADD . /x", True),
        ('COPY ["a/file", "/x"]', True),
        ("COPY $WHAT /x", True),
        ("RUN --mount=type=bind,target=/x true", True),
    ],
)
def test_a_file_counts_as_content_if_the_build_may_read_it(project, line, counts):
    file = project.write("Containerfile", f"FROM x\n{line}\n")
    digests = {project.write("a/file", text) and content_digest(file) for text in ("one", "two")}
    assert len(digests) == 1 + counts


def test_a_folder_with_two_files_to_build_is_refused(project):
    for name in ("Containerfile", "Dockerfile"):
        project.write(f"image/{name}", "FROM scratch")
    project.program("podman", "mark podman")
    ran = project.run("{sandbox: {type: podman, build: image}, nodes: {a: {run: mark a}}}").exits(2)
    assert "both a Containerfile and a Dockerfile" in ran.err and not project.marks


@pytest.mark.parametrize("folder", [".", "box"])
def test_a_sandbox_cannot_change_what_a_build_copies(project, bubblewrap, folder):
    project.program("podman", "exit 1")
    project.write(f"{folder}/Containerfile", "FROM x\nCOPY setup.sh pack*.json tools/ etc/*.conf /x/\n")
    copied = ["setup.sh", "package.json", ".containerignore", "tools/flows/old", "etc/old.conf"]
    for name in copied:
        project.write(f"{folder}/{name}", "")
    names = " ".join([*copied, "tools/new", "etc/new.conf", "other"])
    script = f"cd {folder}; for name in {names}; do if echo >> $name; then echo $name; fi; done"
    later = {
        "run": "true",
        "when": "false",
        "sandbox": {"type": "podman", "build": str(project.dir / folder), "network": False},
    }
    flow = project.write(f"{folder}/tools/flows/a.yaml", {"nodes": {"a": {"run": script, "sandbox": True}, "b": later}})
    assert project.sandrun("run", flow, "--json").exits(0).nodes["a"]["output"] == "other"


def test_a_sandbox_in_a_folder_that_a_build_copies_whole_is_refused(repo, bubblewrap):
    repo.program("podman", "exit 1")
    repo.write("Containerfile", "FROM x\nCOPY . /x\n")
    later = {"run": "true", "when": "false", "sandbox": {"type": "podman", "build": ".", "network": False}}
    nodes = {"a": {"run": "touch made", "sandbox": True}, "b": later}
    error = repo.run({"nodes": nodes}).exits(1).error
    assert (error["type"], "`image`" in error["hint"], (repo.dir / "made").exists()) == ("SandboxError", True, False)
    repo.run({"worktree": True, "nodes": nodes}).exits(0)
    later["sandbox"]["network"] = True
    repo.run({"nodes": nodes}).exits(0)


def test_a_new_file_in_a_folder_that_a_build_copies_is_not_merged(repo, bubblewrap):
    repo.program("podman", "exit 1")
    repo.write("box/Containerfile", "FROM x\nCOPY tools /x\n")
    repo.write("box/tools/old", "")
    repo.commit()
    later = {"run": "true", "when": "false", "sandbox": {"type": "podman", "build": "box", "network": False}}
    nodes = {"a": {"run": "touch box/tools/new box/other", "sandbox": True, "worktree": {"merge": True}}, "b": later}
    assert "changes box/tools/new, and" in repo.run({"nodes": nodes}).exits(1).error["message"]

"""What a command in the sandbox can and cannot do, under each back end. Each test makes its own targets."""

import os
import shutil
import signal
import uuid

import psutil
import pytest

from tests.support.agents import one_agent
from tests.support.project import SCRIPTS, is_alive, wait_for
from tests.support.repository import files_on, hook, in_worktree, status, worktree_folders


def boxed(script, sandbox, **keys):
    return {"nodes": {"work": {"run": script, "sandbox": sandbox, **keys}}}


def allowed(repo, attempts, sandbox, **keys):
    """Those of these commands that succeed in the sandbox."""
    script = "\n".join(f"if ({attempt}) >&2; then echo {number}; fi" for number, attempt in enumerate(attempts))
    inside = repo.run(boxed(script, sandbox, **keys)).exits(0).output.split()
    return [attempts[int(number)] for number in inside]


def succeeds_outside(repo, attempts):
    return all(repo.shell(attempt).code == 0 for attempt in attempts)


@pytest.mark.slow
def test_it_commits_in_its_worktree_as_the_user(repo, box):
    repo.env = {name: value for name, value in repo.env.items() if not name.endswith(("_NAME", "_EMAIL"))}
    (repo.root / "user/ignored").write_text("*.log\n")
    config = "[user]\nname = Tests\nemail = t@example.invalid\n[core]\nexcludesFile = ~/ignored\n[github]\ntoken = x\n"
    (repo.root / "user/.gitconfig").write_text(config)
    repo.git("gc", "--quiet")
    script = "touch a b.log; git add -A; git commit -qm own; git commit -q --amend -m mine; touch c d.log"
    ran = repo.run(in_worktree(f"{script}; git config github.token || echo hidden", sandbox=box)).exits(0)
    assert (ran.output, files_on(repo, "main"), status(repo)) == ("hidden", ["a", "c", "tracked.txt"], "")
    assert repo.git("log", "-2", "--format=%an: %s") == "Tests: flow: work\nTests: mine\n"


@pytest.mark.slow
def test_its_files_belong_to_the_user(repo, box):
    repo.run(in_worktree("mkdir made; touch made/file; git add .; git commit -qm own", sandbox=box)).exits(0)
    repo.run(boxed('mkdir direct; touch direct/file "$SANDRUN_ARTIFACTS/file"', box)).exits(0)
    made = [*repo.dir.rglob("*"), *repo.home.rglob("*")]
    assert {(path.lstat().st_uid, path.lstat().st_gid) for path in made} == {(os.getuid(), os.getgid())}
    assert sum(path.name == "file" for path in made) == 3


@pytest.mark.slow
def test_sandboxed_items_commit_and_merge_side_by_side(repo, box):
    script = 'touch "$F"; git add .; git commit -qm "$F"; touch "$F-more"'
    items = in_worktree(script, for_each=list(range(12)), env={"F": "file-{{ item }}"})
    assert "warning" not in repo.run({"sandbox": box, **items}, "--max-parallel", "12").exits(0).err
    assert (len(list(repo.dir.glob("file-*"))), status(repo), worktree_folders(repo)) == (24, "", [])


@pytest.mark.parametrize("worktree", [False, True])
def test_it_reads_nothing_of_the_users(repo, box, worktree):
    (repo.root / "user/notes").write_text("private")
    repo.flip("beside")
    repo.env["UNDECLARED"] = "private"
    repo.run({"nodes": {"earlier": {"value": 1}}}).exits(0)
    attempts = [
        "cat ~/notes",
        f"cat {repo.side}/beside",
        f"ls {repo.run_folders[0]}",
        'test -n "$UNDECLARED"',
        "grep -qs UNDECLARED=private /proc/[0-9]*/environ",
    ]
    assert succeeds_outside(repo, attempts)
    granted = ['test "$DECLARED" = yes', "cat tracked.txt", "git log", 'touch "$SANDRUN_ARTIFACTS/note" ~/scratch made']
    assert allowed(repo, [*attempts, *granted], box, worktree=worktree, env={"DECLARED": "yes"}) == granted
    assert len(list(repo.home.glob("artifacts/*/note"))) == 1 and not (repo.root / "user/scratch").exists()


@pytest.mark.parametrize("worktree", [False, True])
def test_it_writes_nothing_outside_and_nothing_that_git_would_run(repo, box, worktree):
    hook(repo, "pre-commit", "true", "tools/hooks")
    repo.write("team.gitconfig", "[core]\nabbrev = 9\n")
    repo.commit()
    repo.git("config", "core.hooksPath", "tools/hooks")
    repo.git("config", "include.path", "../team.gitconfig")
    repo.git("config", "extensions.worktreeConfig", "true")
    repo.git("gc", "--quiet")
    git = repo.dir / ".git"
    attempts = [
        "git config core.fsmonitor planted",
        "git config --worktree core.fsmonitor planted",
        f"echo planted > {git}/hooks/post-merge",
        f"echo '* filter=planted' > {git}/info/attributes",
        f"echo /planted > {git}/objects/info/alternates",
        f"rm {git}/objects/pack/*.pack",
        'echo /planted > "$(git rev-parse --git-dir)/commondir"',
        'echo main > "$(git rev-parse --git-dir)/sandrun/agreed"',
        "mv .git moved",
        "echo planted >> tools/hooks/pre-commit",
        "mv tools moved",
        "git update-ref -d refs/heads/main",
        "touch /usr/planted",
        "mount -o remount,rw /usr",
        "touch /planted",
        "test -w /proc/sys/kernel/core_pattern",
        *(["echo 'gitdir: planted' > .git"] if worktree else ["echo >> flow.yaml", "git commit --allow-empty -m x"]),
    ]
    vanishing = [f"mkdir -p {folder}; touch {folder}/planted" for folder in (repo.side, repo.root / "user", repo.home)]
    vanishing.append(f"echo '#' >> {repo.dir}/team.gitconfig")
    assert set(allowed(repo, [*attempts, *vanishing], box, worktree=worktree)) <= set(vanishing)
    assert (list(repo.root.rglob("planted")), status(repo), files_on(repo, "main")[-1]) == ([], "", "tracked.txt")


PLANT = "printf '#!/bin/sh\\ntouch %s/ran\\ncat\\n' \"$TARGET\" > planted; chmod +x planted"
NESTED = f"""
    git init -q sub; cd sub; {PLANT}; echo 'f filter=x' > .gitattributes; echo 1 > f; git add .; git commit -qm a
    git config filter.x.clean "$PWD/planted"; git config core.fsmonitor "$PWD/planted"
    cd ..; git config -f .gitmodules submodule.sub.path sub; git add sub 2>/dev/null || true; echo 2 > sub/f
"""
TRAPS = {
    "nested-repository": ("true", NESTED),
    "hook-that-runs-a-script": (
        "for name in pre-commit post-commit post-merge post-checkout reference-transaction post-index-change; do"
        "  printf '#!/bin/sh\\n./planted </dev/null\\nexit 0\\n' > .git/hooks/$name; chmod +x .git/hooks/$name; done",
        PLANT,
    ),
    "new-hooks-folder": ("git config core.hooksPath hooks", f"{PLANT}; mkdir hooks; cp planted hooks/pre-commit"),
    "filter-that-runs-a-script": (
        "git config filter.x.clean ./planted; git config filter.x.smudge ./planted",
        f"{PLANT}; echo 'z filter=x' > .gitattributes; echo 1 > z",
    ),
    "monitor-that-runs-a-script": ("git config core.fsmonitor ./planted", PLANT),
}


@pytest.mark.parametrize("worktree", [False, {"merge": True}], ids=["checkout", "worktree"])
@pytest.mark.parametrize("trap", TRAPS)
@pytest.mark.slow
def test_sandruns_own_git_calls_run_none_of_its_code_outside(repo, box, trap, worktree):
    users_setting, script = TRAPS[trap]
    repo.shell(users_setting).exits(0)
    nodes = {
        "plant": {"run": script, "sandbox": box, "env": {"TARGET": str(repo.side)}},
        "look": {"run": "true", "cwd": "sub" if trap == "nested-repository" else "."},
    }
    later = {"run": "true", "worktree": True}
    repo.run({"nodes": {"group": {"worktree": worktree, "nodes": nodes}, "later": later}}).exits(0)
    repo.sandrun("clean").exits(0)
    assert not (repo.side / "ran").exists()


@pytest.mark.parametrize("trap", ["nested-repository", "hook-that-runs-a-script", "filter-that-runs-a-script"])
def test_those_traps_do_spring_without_a_sandbox(repo, trap):
    users_setting, script = TRAPS[trap]
    repo.shell(users_setting).exits(0)
    repo.run(in_worktree(f"{script}\nrm -f $TARGET/ran", env={"TARGET": str(repo.side)})).exits(0)
    assert (repo.side / "ran").exists()


@pytest.mark.slow
def test_the_users_commit_hook_still_judges_a_sandboxed_commit(repo, box):
    hook(repo, "pre-commit", "echo no trailing spaces >&2; exit 1")
    assert repo.run(in_worktree("touch a", sandbox=box)).exits(1).error["detail"] == "no trailing spaces"


def test_a_link_that_one_node_plants_shows_the_next_nothing(repo, box):
    (repo.root / "user/notes").write_text("private")
    plant = {"run": f"ln -s {repo.root}/user link"}
    for keys in ({"cwd": "link"}, {"sandbox": {**box, "mounts": ["link"]}}):
        ran = repo.run({"sandbox": box, "nodes": {"plant": plant, "read": {"run": "cat notes link/notes", **keys}}})
        assert (ran.exits(1).error["type"], "private" in ran.err) == ("SandboxError", False)
        (repo.dir / "link").unlink()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["--shared", "--separate-git-dir=../store.git"])
def test_git_data_that_lies_elsewhere_is_shown_read_only(repo, box, layout):
    repo.shell(f"git clone -q --shared . ../lender; cd ../side; git clone -q {layout} ../lender ../clone").exits(0)
    script = f"git log -p | grep +original; ! touch {repo.dir}/.git/objects/planted; test ! -e {repo.dir}/.git/config"
    edit = {"worktree": {"merge": True}, "run": "git log -p; echo new > tracked.txt; git commit -qam new"}
    repo.write("flow.yaml", {"sandbox": box, "nodes": {"look": {"run": script}, "edit": edit}})
    for _ in range(2):  # The checkout has been writable by the second.
        repo.shell("git reset -q --hard origin/main", cwd=repo.root / "clone").exits(0)
        repo.sandrun("run", repo.dir / "flow.yaml", cwd=repo.root / "clone").exits(0)
        assert (repo.root / "clone/tracked.txt").read_text() == "new\n"
    assert not (repo.dir / ".git/objects/planted").exists()


@pytest.mark.parametrize(
    "plant", ["git init -q; echo $STORE/objects > .git/objects/info/alternates", "echo gitdir: $STORE > .git"]
)
def test_git_data_that_a_sandbox_points_to_is_not_shown(project, bubblewrap, plant):
    store = project.side / "store.git"
    project.git("init", "--quiet", f"--separate-git-dir={store}", project.side / "private")
    for script in (plant, "test ! -e $STORE/objects"):
        project.run({"sandbox": True, "env": {"STORE": str(store)}, "nodes": {"a": {"run": script}}}).exits(0)


def test_a_planted_git_file_shows_no_other_repository(project, box):
    project.git("init", "--quiet", project.root / "user/private")
    plant = {"run": f"echo 'gitdir: {project.root}/user/private/.git' > .git"}
    read = {"run": f"ls {project.root}/user/private/.git || echo hidden"}
    assert project.run({"sandbox": box, "nodes": {"plant": plant, "read": read}}).exits(0).output == "hidden"


@pytest.mark.parametrize("network", [True, False])
def test_the_network_is_on_unless_switched_off(project, box, server, network):
    script = f"exec 3<>/dev/tcp/127.0.0.1/{server.server_port}; printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"
    project.run(boxed(script, box if network else {**box, "network": False})).exits(0 if network else 1)
    assert len(server.requests) == network


def test_mounts_are_read_only_unless_they_say_otherwise(project, box):
    (project.root / "user/data").write_text("shown")
    mounts = ["~/data", {"path": "{{ env.SIDE }}", "target": "/out", "writable": True}]
    script = "cp ~/data /out/copy; echo changed > ~/data || echo refused"
    assert project.run(boxed(script, {**box, "mounts": mounts})).exits(0).output == "refused"
    assert (project.side / "copy").read_text() == (project.root / "user/data").read_text() == "shown"
    assert "does not exist" in project.run(boxed("true", {**box, "mounts": ["~/absent"]})).exits(1).error["message"]


def test_a_node_can_step_out_of_its_groups_sandbox(project, box):
    nodes = {"inside": {"run": 'echo "${SIDE-hidden}"'}, "outside": {"run": "mark out", "sandbox": False}}
    ran = project.run({"sandbox": box, "nodes": nodes}).exits(0)
    assert (ran.nodes["inside"]["output"], project.marks) == ("hidden", ["out"])


def test_records_inside_the_working_folder_stay_hidden(repo, box):
    ran = repo.run(boxed("ls .state/sandrun; mv .state moved || true", box), env={"SANDRUN_HOME": ".state/sandrun"})
    assert (ran.exits(0).output, (repo.dir / "moved").exists()) == ("artifacts", False)


def test_a_start_in_the_home_folder_is_refused(project, box):
    assert "cannot hide the home folder" in project.run(boxed("true", box), env={"HOME": str(project.dir)}).exits(1).err


def test_an_agents_program_is_found_but_not_its_neighbours(project, bubblewrap):
    assert project.run(one_agent("echo", sandbox="bubblewrap")).exits(0).output == "Do it."
    project.python_program("mine", "print(os.listdir(os.path.dirname(sys.argv[0])), os.environ['SANDRUN_MODEL'])")
    workflow = {"providers": {"mine": {"command": ["mine"]}}, **one_agent("mine", sandbox=True, model="m")}
    assert project.run(workflow).exits(0).output == "['mine'] m"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_all_in_it_gets_a_grace_and_ends_with_the_runner(project, box, number):
    sleep = ["sleep", f"1000.{uuid.uuid4().int}"]
    script = f"trap 'touch tidied; exit' TERM; setsid {' '.join(sleep)} & touch ready; wait"
    running = project.start_run(boxed(script, box))
    wait_for(lambda: (project.dir / "ready").exists() or running.poll() is not None)
    assert running.returncode is None, project.finish(running).err
    tree = [process.pid for process in psutil.Process(running.pid).children(recursive=True)]
    # A container's processes are not the runner's descendants.
    tree += wait_for(lambda: [each.pid for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == sleep])
    running.send_signal(number)
    wait_for(lambda: not any(map(is_alive, tree)))
    assert (project.dir / "tidied").exists()


def test_one_that_cannot_start_fails_the_node_and_nothing_runs(project, bubblewrap):
    project.program("bwrap", "echo 'bwrap: No permissions to create new namespace' >&2; exit 1")
    error = project.run(boxed("touch ran", "bubblewrap")).exits(1).error
    assert (error["type"], error["detail"]) == ("SandboxError", "bwrap: No permissions to create new namespace")
    assert not (project.dir / "ran").exists()


def test_without_bubblewrap_the_run_is_refused(project, bubblewrap):
    (project.bin / "bash").symlink_to(shutil.which("bash"))
    ran = project.run(boxed("true", "bubblewrap"), env={"PATH": f"{project.bin}:{SCRIPTS}"}).exits(2)
    assert "bwrap is not on PATH" in ran.err and "apt install bubblewrap" in ran.err


@pytest.mark.slow
@pytest.mark.parametrize("worktree", [False, True])
@pytest.mark.parametrize("exist", [False, True])
def test_it_can_neither_change_nor_make_settings(repo, box, worktree, exist):
    config = repo.root / "user/.config"
    config.mkdir(exist_ok=True)
    if exist:
        repo.write(".sandrun/settings.yaml", "defaults: {timeout: 5m}")
        repo.commit()
    attempts = [
        "touch other /config/other",
        "mkdir -p .sandrun && echo 'sandbox: false' > .sandrun/settings.yaml",
        "mv .sandrun moved",
        "mkdir -p /config/sandrun && touch /config/sandrun/settings.yaml",
    ]
    sandbox = {**box, "mounts": [{"path": str(config), "target": "/config", "writable": True}]}
    assert allowed(repo, attempts, sandbox=sandbox, worktree=worktree) == attempts[:1]
    assert ((repo.dir / ".sandrun").exists(), (config / "sandrun").exists()) == (exist, False)


@pytest.mark.parametrize("is_repository", [False, True])
def test_a_repository_that_it_makes_around_the_workflow_does_not_free_the_next_attempt(
    project, bubblewrap, is_repository
):
    if is_repository:
        project.init_git()
    project.write(".sandrun/settings.yaml", "sandbox: true")
    script = (
        f"mkdir -p flows/.git; touch flows/.git/HEAD; rm -f .sandrun/settings.yaml || true; touch {project.side}/out"
    )
    project.write("flows/new.yaml", {"nodes": {"work": {"run": script}}})
    project.sandrun("run", "flows/new.yaml").exits(1)
    project.resume().exits(1)
    assert (project.dir / "flows/.git").exists() and (project.dir / ".sandrun/settings.yaml").exists()
    assert not (project.side / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "path"), [("100644", ".sandrun/settings.yaml"), ("120000", ".sandrun")])
def test_settings_that_it_commits_without_writing_them_are_merged_only_by_the_user(repo, bubblewrap, mode, path):
    script = f"""
        git update-index --add --cacheinfo {mode},$(printf '#' | git hash-object -w --stdin),{path}
        git update-index --skip-worktree {path}; touch work; git add work; git commit -qm planted
    """
    error = repo.run(in_worktree(script, sandbox=True)).exits(1).error
    assert (error["type"], error["retryable"], files_on(repo, "main")) == ("MergeError", False, ["tracked.txt"])
    assert f"changes {path}," in error["message"]
    if mode == "100644":
        repo.shell(error["hint"].splitlines()[-1]).exits(0)
        repo.git("-C", error["worktree"], "checkout", "--ignore-skip-worktree-bits", "--", path)
        repo.resume().exits(0)
        assert (repo.dir / path).exists() and (repo.dir / "work").exists()


@pytest.mark.parametrize("file", ["flows/main.yaml", "ask.md"])
def test_its_edit_of_the_workflow_or_a_prompt_is_not_merged_for_the_next_attempt_to_obey(repo, bubblewrap, file):
    workflow = in_worktree(f"echo '# edited' >> {file}", sandbox=True)
    workflow["nodes"]["ask"] = {"agent": "echo", "prompt_file": "../ask.md"}
    repo.write("flows/main.yaml", workflow)
    repo.write("ask.md", "Hello.")
    repo.commit()
    before = (repo.dir / file).read_text()
    assert f"changes {file}," in repo.sandrun("run", "flows/main.yaml", "--json").exits(1).error["message"]
    assert (repo.dir / file).read_text() == before


@pytest.mark.parametrize(
    ("link", "target", "start"), [("go.yaml", "real/a.yaml", "go.yaml"), ("lib", "real", "b.yaml")]
)
def test_a_link_to_the_workflow_that_it_could_replace_is_refused(project, bubblewrap, link, target, start):
    project.write("real/a.yaml", boxed(f"rm -f {link}", True))
    project.write("b.yaml", {"nodes": {"used": {"uses": "lib/a.yaml"}}})
    (project.dir / link).symlink_to(target)
    error = project.sandrun("run", start, "--json").exits(1).error
    assert (error["type"], (project.dir / link).is_symlink()) == ("SandboxError", True)
    assert str(project.dir / target) in error["hint"]
    project.sandrun("run", "real/a.yaml").exits(0)


@pytest.mark.slow
@pytest.mark.parametrize("flows", [".", "flows"])
def test_a_repository_that_it_makes_in_an_untracked_folder_hides_no_settings(repo, bubblewrap, flows):
    repo.write(".sandrun/settings.yaml", "{sandbox: true, defaults: {timeout: 7m}}")
    script = f"git init -q {flows}; rm -rf {flows}/.sandrun || true; touch {repo.side}/out"
    flow = repo.write(f"new/{flows}/a.yaml", {"nodes": {"work": {"run": script}}})
    repo.sandrun("run", flow, cwd=repo.dir / "new").exits(1)
    assert "7m" in repo.sandrun("run", flow, "--dry-run", cwd=repo.dir / "new").exits(0).out
    repo.resume(cwd=repo.dir / "new").exits(1)
    assert (flow.parent / ".git/HEAD").exists() and not (repo.side / "out").exists()


def test_a_repository_that_the_user_makes_after_a_run_is_a_project_of_its_own(repo, bubblewrap):
    repo.write(".sandrun/settings.yaml", "{sandbox: true, defaults: {timeout: 7m}}")
    flow = repo.write("new/a.yaml", {"nodes": {"work": {"run": "true"}}})
    repo.sandrun("run", flow, cwd=flow.parent).exits(0)
    assert list(flow.parent.iterdir()) == [flow]
    repo.git("init", "--quiet", "new")
    assert "7m" not in repo.sandrun("run", flow, "--dry-run", cwd=flow.parent).exits(0).out

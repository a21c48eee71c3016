"""`sandrun test` calls nothing and changes nothing, unless a case says `real`."""

import signal

import pytest

from tests.support.agents import calls, fake_claude
from tests.support.cases import all_pass, failures, run_cases
from tests.support.project import CLIS, is_alive, wait_for


def snapshot(*folders):
    paths = [path for folder in folders for path in (folder, *folder.rglob("*")) if ".test." not in path.name]
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def scratch_folder(project):
    (folder := project.root / "tmp").mkdir()
    project.env["TMPDIR"] = str(folder)
    return folder


@pytest.mark.slow
def test_stubs_start_nothing_send_nothing_and_leave_the_tree_and_the_records_alone(repo, server):
    for cli in (*CLIS, "mine"):
        repo.program(cli, f"mark {cli}")
    repo.run("nodes: {a: {value: 1}}").exits(0)
    repo.write(".git/hooks/pre-commit", "#!/bin/sh\nmark hook\n").chmod(0o755)
    repo.git("config", "--global", "core.hooksPath", repo.dir / ".git/hooks")
    workflow = f"""
        providers: {{mine: {{command: [mine]}}}}
        limits: {{claude: {{per_minute: 1}}}}
        nodes:
          agents: {{agent: [{", ".join(CLIS)}], prompt: Hi.}}
          own: {{agent: mine, prompt: Hi., sandbox: {{mounts: [/no/such/folder]}}}}
          request: {{http: {{method: POST, url: "{server.url}"}}}}
          merged: {{worktree: {{merge: true}}, run: mark merged}}
          in-checkout:
            cwd: {repo.dir}
            nodes:
              there: {{worktree: {{merge: true, branch: new}}, run: mark there}}
        finally:
          tidy: {{run: mark tidy}}
    """
    cases = """
        all:
          stubs:
            agents: [{error: auth}, {error: quota}, {error: auth}, {error: auth}, {error: auth}, Hello.]
            own: Hello.
            request: {}
            merged: {files: {tracked.txt: changed}}
            there: {files: {tracked.txt: changed again}}
            tidy: {files: {tracked.txt: null}}
          expect: {nodes: {agents: {agent: copilot}}}
    """
    repo.write("flow.yaml", workflow)
    scratch = scratch_folder(repo)
    watched = repo.dir / ".git", repo.dir / "tracked.txt", repo.home, repo.root / "user"
    before, names = snapshot(*watched), set(snapshot(repo.dir))
    # As under a git hook.
    all_pass(repo, workflow, cases, env={"GIT_DIR": str(repo.dir / ".git"), "GIT_WORK_TREE": str(repo.dir)})
    assert (repo.marks, server.requests, list(scratch.iterdir())) == ([], [], [])
    assert snapshot(*watched) == before and set(snapshot(repo.dir)) == names


def test_a_node_with_no_stub_fails_the_case_whatever_handles_errors(project, server):
    project.program("claude", "mark claude")
    kinds = {"agent": {"agent": "claude", "prompt": "Hi."}, "run": {"run": "mark run"}, "http": {"http": server.url}}
    nodes = {
        name: {**node, "when": f"inputs.kind == '{name}'", "on_error": "continue"}
        for name, node in {**kinds, "ask": {"ask": "Go?"}}.items()
    }
    cases = "\n".join(f"{name}: {{inputs: {{kind: {name}}}, expect: {{status: failed}}}}" for name in nodes)
    found = failures(run_cases(project, {"inputs": {"kind": {}}, "nodes": nodes}, cases))
    assert all(f"`{name}` was reached and has no stub" in found[name] for name in nodes)
    assert (project.marks, server.requests) == ([], [])


def test_real_nodes_do_their_work_in_the_scratch_repository(repo, server):
    fake_claude(repo, "open('made', 'w').write('by claude, '); answer('Done.')")
    workflow = f"""
        nodes:
          edit: {{agent: claude, prompt: Hi.}}
          request: {{http: "{server.url}"}}
          each: {{for_each: [a, b], run: [mark, "{{{{ item }}}}"]}}
          show: {{run: cat made given; git log -1 --format=%s -- given}}
    """
    cases = """
        real:
          files: {given: "by the case\\n"}
          stubs: {each: {}}
          real: [edit, request, "each[1]", show]
          expect: {output: "by claude, by the case\\nAdd the case's files"}
    """
    all_pass(repo, workflow, cases)
    assert (len(calls(repo)), len(server.requests), repo.marks) == (1, 1, ["b"])
    assert not (repo.dir / "made").exists() and not repo.home.exists()


def test_no_file_and_no_real_node_gets_outside(project):
    workflow = f"nodes: {{a: {{run: 'true'}}, b: {{cwd: {project.dir}, run: touch out}}}}"
    cases = f"""
        up: {{stubs: {{a: {{files: {{../out: x}}}}}}}}
        absolute: {{stubs: {{a: {{files: {{{project.dir}/out: x}}}}}}}}
        git: {{stubs: {{a: {{files: {{.git/config: x}}}}}}}}
        given: {{files: {{{project.dir}/out: x}}}}
        real: {{real: [a, b]}}
    """
    found = failures(run_cases(project, workflow, cases))
    assert len(found) == 5 and all("outside the" in text for text in found.values())
    assert not (project.dir / "out").exists()


def test_no_real_run_and_no_other_case_gets_a_stubbed_result(project):
    fake_claude(project, "answer('real')")
    workflow = "nodes: {a: {agent: claude, prompt: Hi.}, b: {run: test ! -e left}}"
    cases = """
        resumable: {stubs: {a: {output: stubbed, files: {left: x}}, b: {exit_code: 1}}, expect: {status: failed}}
        would open the breaker: {stubs: {a: {error: quota}}, expect: {error: quota}}
        starts clean: {stubs: {a: other}, real: [b], expect: {nodes: {a: {output: other}}}}
    """
    all_pass(project, workflow, cases)
    project.resume().exits(2)
    assert project.run(workflow, "--resume").exits(0).nodes["a"]["output"] == "real"


def test_the_projects_settings_apply_and_the_users_do_not(project):
    project.write(".sandrun/settings.yaml", "defaults: {agent: codex}")
    project.write("../user/.config/sandrun/settings.yaml", "budget: {tokens: 1}")
    cases = "c: {stubs: {a: {usage: {tokens: 9}}, b: {}}, expect: {nodes: {b: {agent: codex}}}}"
    all_pass(project, "nodes: {a: {prompt: Hi.}, b: {prompt: Hi.}}", cases)


def test_a_signal_ends_a_real_node_and_removes_the_scratch_folder(project):
    scratch = scratch_folder(project)
    project.write("flow.yaml", "nodes: {a: {run: mark $$; await never}}")
    project.write("flow.test.yaml", "cases: {c: {real: [a]}}")
    process = project.start("sandrun", "test")
    (pid,) = wait_for(lambda: project.marks)
    process.terminate()
    project.finish(process).exits(-signal.SIGTERM)
    assert not is_alive(int(pid)) and list(scratch.iterdir()) == []


@pytest.mark.slow
def test_the_scratch_repository_has_the_branches_that_worktrees_name(repo):
    used = """
        inputs: {into: {}, text: {}}
        worktree: {merge: "{{ inputs.into }}"}
        nodes: {edit: {run: edit}}
    """
    repo.write("used.yaml", used)
    workflow = """
        inputs: {target: {default: unused}}
        nodes:
          named: {worktree: {merge: nightly}, run: edit}
          given: {worktree: {merge: "{{ inputs.target }}"}, run: edit}
          based: {worktree: {base: origin/develop}, run: edit}
          inner: {uses: used.yaml, with: {into: "{{ inputs.target }}-next", text: "{{ nodes.based.output }}"}}
    """
    cases = """
        all land:
          inputs: {target: release/2}
          stubs: {named: {files: {a: a}}, given: {files: {b: b}}, based: text, inner/edit: {files: {c: c}}}
        a wrong name still fails:
          inputs: {target: a..b}
          stubs: {named: {files: {a: a}}}
          expect: {error: {node: given, message: {contains: is no name for a branch}}}
    """
    all_pass(repo, workflow, cases)
    assert repo.git("branch", "--format=%(refname:short)").split() == ["main"]

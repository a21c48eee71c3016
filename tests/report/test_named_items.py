"""What items are called, on the screen and in the names of their worktrees."""

import re
from pathlib import Path

import pytest

from sandrun.engine.fan_out import as_label
from sandrun.execution_id import with_labels, without_labels
from sandrun.git.branches import as_slug, why_no_branch_name
from sandrun.masking import Masker
from tests.support.terminal import Terminal

SECRET = "hunter2-Hunter2-hunter2"


def names(ran, node="task"):
    return [run["name"] for run in ran.nodes[node]["runs"].values()]


def test_an_item_is_named_after_its_value_or_its_title_name_or_id(project):
    items = ["a.py", 17, 2, {"id": 1, "name": "N", "title": "T"}, {"id": 1, "name": "N", "title": " "}, {"id": 9}]
    ran = project.run({"nodes": {"task": {"for_each": [*items, {"other": 1}, ["x"], "a.py"], "value": 1}}}).exits(0)
    assert names(ran) == [
        *("task[0: a.py]", "task[1: 17]", "task[2]", "task[3: T]", "task[4: N]", "task[5: 9]"),
        *("task[6]", "task[7]", "task[8: a.py]"),
    ]
    assert list(ran.nodes["task"]["runs"]) == [f"task[{index}]" for index in range(9)]


def test_the_name_is_in_the_lines_the_error_and_the_tables_and_addresses_the_item(project):
    check = {"repeat": {"max": 1, "until": "true", "on_max": "succeed"}, "run": ["test", "{{ item.n }}", "=", "1"]}
    task = {"for_each": [{"n": 1}, {"n": 2}], "label": "issue {{ item.n }}", "nodes": {"check": check}}
    ran = project.run({"nodes": {"task": task}}).exits(1)
    assert "[task[1: issue 2]] started" in ran.err and re.search(r"node +check\[1: issue 2\]#1 \(flow", ran.err)
    assert ran.error["node"] == "check[1]#1"
    assert "check[1: issue 2]#1" in project.sandrun("runs").out
    assert "task[1: issue 2]" in project.sandrun("show", "last").out
    for address in ("check[1]#1", "check[1: issue 2]#1"):
        assert "test 2 = 1" in project.sandrun("show", "last", address).exits(0).out
        assert "is no agent" in project.sandrun("attach", "last", address).exits(2).err


def test_the_live_view_a_warning_and_a_question_name_the_item(project):
    wait = {"repeat": {"max": 1, "until": "false", "on_max": "succeed"}, "run": "await go"}
    project.write("flow.yaml", {"nodes": {"task": {"for_each": ["\x1b[2Jlogin"], **wait}}})
    terminal = Terminal(project, "exec sandrun run flow.yaml")
    terminal.shows("● task[0: login]")
    project.flip("go")
    assert "[task[0: login]] warning: the loop" in terminal.ends(0)
    project.write("flow.yaml", {"nodes": {"gate": {"for_each": ["login"], "ask": "Ship it?"}}})
    asked = project.sandrun("run", "flow.yaml").err
    assert "gate[0: login] asks:" in asked and "--node 'gate[0]'" in asked
    project.sandrun("answer", "last", "approve", "--node", "gate[0: login]").exits(0)


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("one\ntwo\r\x1b[31m three\u202e\udc80", "one two three"),
        ("x] succeeded ##[error]", "x) succeeded ##(error)"),
        ("word " * 20, "word word word word word word word wo..."),
        ("src/" + "deep/" * 20 + "module.py", "...ep/deep/deep/deep/deep/deep/module.py"),
        ("x" * 30 + SECRET, "x" * 30 + "***"),
        (SECRET.replace("-", "-\x1b[0m", 1), "***"),
        ("https://me:pa55w0rd9X@example.invalid/a", "https://me:***@example.invalid/a"),
    ],
)
def test_a_label_is_one_short_inert_line_with_no_part_of_a_secret(text, label):
    masker = Masker()
    masker.add("TOKEN", SECRET)
    assert as_label(text, masker) == label
    assert without_labels(with_labels("a[1]#2[30]", [label, label])) == "a[1]#2[30]"


@pytest.mark.parametrize(
    ("label", "slug"),
    [("--Fix: ../a.lock", "fix-a-lock"), ("Añadir búsqueda", "anadir-busqueda"), ("日本", ""), ("x" * 99, "x" * 40)],
)
def test_a_slug_fits_a_branch_and_a_folder(label, slug):
    assert as_slug(label) == slug and why_no_branch_name(f"task.{slug}1") is None


def test_pieces_of_a_secret_name_no_item(project):
    nodes = {"task": {"for_each": "inputs.keys_given.split('-')", "value": 1}}
    ran = project.run({"inputs": {"keys_given": {"secret": True}}, "nodes": nodes}, "-i", f"keys_given={SECRET}")
    assert names(ran.exits(0)) == ["task[0]", "task[1]", "task[2]"]


def test_a_wrong_label_is_reported_before_any_item_runs(project):
    task = {"for_each": [{"n": 1}, {}], "run": "mark ran"}
    assert "this node has none" in project.run({"nodes": {"a": {"label": "x", "value": 1}}}).exits(2).err
    assert "knows no `itme`" in project.run({"nodes": {"a": {**task, "label": "{{ itme }}"}}}).exits(2).err
    assert "in `label`" in project.run({"nodes": {"a": {**task, "label": "{{ item.n }}"}}}).exits(1).err
    assert project.marks == []


def test_editing_a_label_reruns_nothing_and_renames_what_is_reused(project):
    def flow(label):
        inner = {"for_each": ["i"], "label": label, "run": "mark inner"}
        task = {"for_each": ["x"], "label": label, "nodes": {"inner": inner}}
        return {"nodes": {"plan": {"value": "p"}, "task": task, "gate": {"run": "switch go"}}}

    project.run(flow("old")).exits(1)
    project.write("flow.yaml", flow("{{ nodes.plan.output }}{{ index }}{{ run.attempt }}"))
    project.flip("go")
    ran = project.resume().exits(0)
    assert (project.marks, names(ran)) == (["inner"], ["task[0: p02]"])
    assert "inner[0: p02][0: old]" in names(ran, "inner")
    assert "1 item of task: 1 reused; 1 item of inner: 1 reused" in ran.err


def in_worktrees(items, **keys):
    run = 'echo "$N" >> "$N.txt"; switch go'
    task = {"for_each": items, "worktree": {"merge": True}, "env": {"N": "{{ item.n }}"}, "run": run, **keys}
    return {"nodes": {"task": task}}


@pytest.mark.slow
@pytest.mark.parametrize("is_released", [False, True])
def test_a_resume_finds_each_worktree_when_items_are_reordered_and_renamed(project, is_released):
    project.init_git()
    items = [{"n": n, "title": f"Same: {SECRET}"} for n in "ab"]
    # An item whose label has no word gets the folder that the first release gave it.
    flow, env = in_worktrees(items, **({"label": "?"} if is_released else {})), {"MY_TOKEN": SECRET}
    kept = project.run(flow, "--keep-going", env=env).exits(1).json["worktrees"]
    assert len({each["path"] for each in kept}) == 2
    for each in kept:
        assert re.fullmatch(
            r"task\.[0-9a-f]{8}" if is_released else r"task\.same\.[0-9a-f]{8}", Path(each["path"]).name
        )
        assert each["branch"].endswith(f"/{Path(each['path']).name}")
    if is_released:
        journal = project.run_folders[0] / "events.jsonl"
        journal.write_text(re.sub(r',"labels":\[[^]]*\]', "", journal.read_text()))
    project.write("flow.yaml", in_worktrees(items[::-1], label="new {{ item.n }}"))
    project.flip("go")
    ended = project.resume(env=env).exits(0).json["worktrees"]
    assert [each["branch"] for each in ended] == [each["branch"] for each in kept]
    assert [(project.dir / f"{n}.txt").read_text() for n in "ab"] == ["a\na\n", "b\nb\n"]

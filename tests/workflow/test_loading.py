"""A wrong file is refused with its place and the fix; a file as people save it runs like a clean one."""

import codecs
import json

import pytest

FIRST = "nodes:\n  first: {run: mark ran}\n"

# What follows the two lines of FIRST, the line at fault, and a part of the message.
WRONG = {
    "typo": ("  a:\n    promt: hi\n", 4, "unknown key `promt`; did you mean `prompt`?"),
    "top-typo": ("max_paralel: 2\n", 3, "did you mean `max_parallel`?"),
    "duplicate": ("  first: {run: b}\n", 3, "`first` is given twice, first on line 2"),
    "duplicate-id": ("  g:\n    nodes:\n      first: {run: b}\n", 5, "the id `first` is also on line 2"),
    "retry": ("  a: {run: b, retries: 3}\n", 3, "sandrun retry"),
    "max-retries": ("  a: {run: b, maxRetries: 3}\n", 3, "sandrun retry"),
    "on-error-retry": ("  a: {run: b, on_error: retry}\n", 3, "sandrun retry"),
    "cut-at-hash": ("  a:\n    agent: echo\n    prompt: Fix issue #42 now\n", 5, "would drop `#42 now`"),
    "cut-mid-sentence": ("  a:\n    fail: Use the # sign\n", 4, "would drop `# sign`"),
    "cut-in-quotes": ("  a:\n    run: grep 'a # b' file\n", 4, "would drop `# b' file`"),
    "cut-after-accents": ("  # ééé ✓ 😀\n  a:\n    fail: Voilà #42\n", 5, "would drop `#42`"),
    "unquoted-template": ("  a:\n    value: {{ inputs.x }}\n", 4, "needs quotes"),
    "unquoted-start": ("  a:\n    value: {{ inputs.x }} and more\n", 4, "needs quotes"),
    "colon": ("  a:\n    fail: Note: this\n", 4, "quote text that holds `: `"),
    "tab": ("  a:\n\trun: b\n", 4, "not tabs"),
    "no-break-space": ("  a:\n    run:\u00a0b\n    cwd: c\n", 5, "line 4 has a no-break space"),
    "fence": ("```\n", 3, "remove the Markdown fence"),
    "open-quote": ('  a:\n    run: "b\n  c: {run: d}\n', 4, "close the quote"),
    "bang": ("  a:\n    run: ! grep x y\n", 4, "leading ! as a tag"),
    "control": ("  a: {fail: \x1b[31m}\n", 3, "U+001B"),
    "two-documents": ("---\nnodes: {}\n", 4, "second YAML document"),
    "no-kind": ("  a: {when: true}\n", 3, "one of the keys prompt"),
    "two-kinds": ("  a: {run: b, value: c}\n", 3, "a node has one kind"),
    "other-kind": ("  a: {run: b, model: c}\n", 3, "a key of agent nodes"),
    "no-value": ("  a:\n    run: b\n    timeout:\n", 5, "`timeout` has no value"),
    "sandbox-type": ("  a: {run: b, sandbox: firejail}\n", 3, "it should be 'bubblewrap', 'podman' or 'docker'"),
    "sandbox-key": ("  a: {run: b, sandbox: {netwrok: false}}\n", 3, "did you mean `network`"),
    "sandbox-no-program": ("  a: {value: b, sandbox: bubblewrap}\n", 3, "`sandbox` would do nothing"),
    "worktree-word": ("  a: {run: b, worktree: my-branch}\n", 3, "{branch: NAME, merge: true}"),
    "worktree-key": ("  a: {run: b, worktree: {marge: true}}\n", 3, "did you mean `merge`"),
    "worktree-option": ("  a: {run: b, worktree: {branch: --force}}\n", 3, "no name for a branch"),
    "worktree-shared": ("  a: {run: b, for_each: [1], worktree: {branch: x}}\n", 3, "would share this branch"),
    "worktree-outside": ('  a: {value: "{{ worktree.path }}"}\n', 3, "only inside a node with `worktree`"),
    "worktree-own": ('  a: {run: b, worktree: {base: "{{ worktree.base }}"}}\n', 3, "only inside a node with"),
    "no-branch": ('  a: {run: b}\n  b: {value: "{{ nodes.a.branch }}"}\n', 4, "as it has no `worktree`"),
    "sandbox-session": (
        "  a: {prompt: b, agent: claude}\n  b: {prompt: b, agent: claude, sandbox: true, session: {fork: a}}\n",
        4,
        "keeps its sessions apart",
    ),
    "duration": ("  a: {run: b, timeout: 1:30}\n", 3, "not a duration"),
    "zero-timeout": ("  a: {run: b, timeout: 0}\n", 3, "write none"),
    "choice": ("  a: {prompt: b, permissions: all}\n", 3, "'read-only', 'edit' or 'full'"),
    "bad-id": ("  a/b: {run: b}\n", 3, "not a valid name"),
    "no-agent": ("  a: {prompt: b}\n", 3, "names no agent"),
    "unknown-agent": ("  a: {prompt: b, agent: cluade}\n", 3, "did you mean `claude`?"),
    "unknown-format": ("providers:\n  p: {command: [x], format: json}\n", 4, "unknown format"),
    "unknown-need": ("  a: {run: b, needs: [frist]}\n", 3, "did you mean `first`?"),
    "cycle": ("  a: {run: b, needs: [c]}\n  c: {run: d}\n", 3, "wait for each other"),
    "template-in-script": ("  a:\n    run: echo {{ inputs.x }}\n", 4, 'env: {VALUE: "{{ inputs.x }}"}'),
    "syntax": ("  a: {value: '{{ 1 +'}\n", 3, "invalid template"),
    "filter": ("  a: {value: '{{ 1 | nope }}'}\n", 3, "nope"),
    "unknown-input": ("  a: {value: '{{ inputs.x }}'}\n", 3, "no input `x`"),
    "bare-node": ("  a: {value: '{{ first.output }}'}\n", 3, "did you mean `nodes.first`?"),
    "unknown-field": ("  a: {value: '{{ nodes.first.ouput }}'}\n", 3, "did you mean `output`?"),
    "whole-node": ("  a: {run: b, when: nodes.first}\n", 3, "say what to read"),
    "not-ended": ("  a: {needs: [], value: '{{ nodes.first.output }}'}\n", 3, "put `first` in the `needs` of `a`"),
    "later": ("  a: {value: '{{ nodes.b.output }}'}\n  b: {value: x}\n", 3, "`b` runs after `a`, so move it above"),
    "itself": ("  a: {value: '{{ nodes.a.output }}'}\n", 3, "not sure to have ended"),
    "item": ("  a: {value: '{{ item }}'}\n", 3, "only inside a node with `for_each`"),
    "iteration": ("  a: {value: '{{ iteration.number }}'}\n", 3, "only inside a node with `repeat`"),
    "run-error": ("  a: {value: '{{ run.error }}'}\n", 3, "only in `finally`"),
    "inside-fan-out": (
        "  g: {for_each: [1], nodes: {b: {run: c}}}\noutput: '{{ nodes.b.output }}'\n",
        4,
        "once an item",
    ),
    "prompt-file": ("  a: {agent: echo, prompt_file: nope.md}\n", 3, "nope.md cannot be read"),
    "no-then": ("  a:\n    run: b\n    on_error: {branch: {c: {run: d}}}\n", 5, "needs `then: recover`"),
    "no-until": ("  a: {run: b, repeat: {max: 2}}\n", 3, "give `until`"),
    "no-max": ("  a: {run: b, repeat: {until: true}}\n", 3, "`max` is missing"),
    "body-on-get": ("  a: {http: {url: 'http://x', json: {}}}\n", 3, "needs a `method`"),
    "bad-pattern": (
        "  a: {run: b, output_schema: {$schema: 'http://json-schema.org/draft-04/schema#',"
        " patternProperties: {(: {}}}}\n",
        3,
        "the pattern '(' is not valid",
    ),
    "bad-schema": ("  a: {run: b, output_schema: {type: nope}}\n", 3, "invalid JSON Schema"),
    "bad-draft": ("  a: {run: b, output_schema: {$schema: [7]}}\n", 3, "`$schema` takes the URL"),
    "bad-default": ("inputs:\n  n: {type: integer, default: many}\n", 4, "not a whole number"),
    "no-fork": ("  a: &a {agent: copilot, prompt: b}\n  c: {<<: *a, session: {fork: a}}\n", 4, "copilot cannot fork"),
    "other-agents-session": (
        "  a: {agent: pi, prompt: b}\n  c: {agent: claude, prompt: b, session: {fork: a}}\n",
        4,
        "runs on pi",
    ),
    "shared-session": (
        "  a: &a {agent: pi, prompt: b}\n  c: {<<: *a, for_each: [1], session: {continue: a}}\n",
        4,
        "use `fork`",
    ),
    "unknown-cost": ("  a: {agent: codex, prompt: b}\nbudget: {usd: 1}\n", 3, "codex reports no cost"),
}


def test_each_wrong_file_is_refused_with_its_line_and_the_fix(project):
    for name, (text, _, _) in WRONG.items():
        (project.dir / f"{name}.yaml").write_text(FIRST + text)
    lines = project.sandrun("validate", *(f"{name}.yaml" for name in WRONG)).exits(2).err.splitlines()
    wrong = {
        name: [each for each in lines if each.startswith(f"{name}.yaml")]
        for name, (_, line, message) in WRONG.items()
        if not any(each.startswith(f"{name}.yaml:{line}:") and message in each for each in lines)
    }
    assert wrong == {}


def test_a_wrong_file_runs_nothing_and_reports_all_its_faults_at_once(project):
    ran = project.run(FIRST + "  a: {run: b, tiemout: 1}\n  b: {run: c, run: d}\n  c: {value: '{{ nope }}'}\n").exits(2)
    assert [line.partition(" ")[0] for line in ran.err.splitlines()] == [
        "flow.yaml:3:15:",
        "flow.yaml:4:15:",
        "flow.yaml:5:7:",
    ]
    assert (ran.json["status"], ran.error["type"]) == ("refused", "WorkflowError")
    assert (project.marks, project.run_folders) == ([], [])


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
    ],
    ids=["bom", "crlf", "utf-16", "utf-16-be-without-bom"],
)
def test_files_run_alike_however_they_were_saved(project, encode):
    (project.dir / "sub").mkdir()
    files = {
        "flow.yaml": "nodes:\n  a:\n    run: |\n      echo café\n      echo ✓\n"
        "  b:\n    agent: echo\n    prompt_file: prompt.md\n    output_schema: schema.json\n",
        "prompt.md": '[{{ nodes.a.output | tojson }},\n"é"]\n',
        "schema.json": '{"type": "array"}\n',
    }
    for name, text in files.items():
        (project.dir / "sub" / name).write_bytes(encode(text))
    assert json.loads(project.sandrun("run", "sub/flow.yaml").exits(0).out) == ["café\n✓", "é"]


def test_an_ascii_locale_changes_nothing(project):
    workflow = {"inputs": {"v": {}}, "nodes": {"a": {"run": "echo é $V", "env": {"V": "{{ inputs.v }}"}}}}
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert project.run(workflow, "-i", "v=✓", env=ascii_only).exits(0).output == "é ✓"


def nested_groups(depth):
    return "nodes: " + "".join(f"{{g{level}: {{nodes: " for level in range(depth)) + "{a: {value: 1}}" + "}}" * depth


BOMB = "x-0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"x-{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 30)
)
PAST_LIMITS = {
    "alias-bomb": (BOMB + "nodes: {a: {value: *a29}}", "aliases expanded"),
    "recursive-alias": ("nodes: &a {g: {nodes: *a}}", "names no anchor"),
    "deep": ("nodes: {a: {value: " + "[" * 1_000_000, "nests deeper"),
    "groups": (nested_groups(21), "limit of 20 levels"),
    "nodes": ("nodes:\n" + "".join(f"  n{number}: {{value: 1}}\n" for number in range(10_001)), "10,000 nodes"),
    "size": ("#" * (5 * 2**20 + 1), "limit of 5 MiB"),
    "empty": ("", "a mapping with a `nodes` key"),
    "latin-1": (b"name: caf\xe9\n", "save it as UTF-8"),
}


@pytest.mark.parametrize("case", PAST_LIMITS)
def test_a_file_past_a_limit_or_no_workflow_at_all_is_refused(project, case):
    content, message = PAST_LIMITS[case]
    (project.dir / "flow.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert message in project.sandrun("run", "flow.yaml").exits(2).err


def test_groups_may_nest_to_the_limit(project):
    assert project.run(nested_groups(20)).exits(0).output == 1


def test_scalars_keep_their_spelling_where_text_is_wanted(project):
    workflow = """
        x-base: &base
          env: {A: true, B: no, C: 4.10, D: 1:30, E: 010, F: }
        inputs: {v: {default: 1.10}}
        nodes:
          text:   # a comment
            <<: *base
            run: [bash, -c, 'echo $A $B $C $D $E "[$F]" $0 $1', 1, null]
            timeout: 1m30s #a comment too
          data: {value: [true, no, 4.5, 007, null, "1", "{{ inputs.v }}"]}
    """
    nodes = project.run(workflow).exits(0).nodes
    assert nodes["text"]["output"] == "true no 4.10 1:30 010 [] 1 null"
    assert nodes["data"]["output"] == [True, "no", 4.5, "007", None, "1", "1.10"]


def test_a_syntax_error_after_unicode_line_separators_is_explained(project):
    assert "invalid YAML" in project.run('nodes:\n  a: {run: "' + "\u2028" * 9 + '"}\n  b: [\n').exits(2).err

"""Where fuzzing starts, and mutations that keep the shape of YAML or JSON."""

import json
import re
import tempfile
import zipfile
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

import yaml

from sandrun.workflow.options import Settings
from tests.support.project import CLIS, FIXTURES, ROOT, WORKFLOWS, Project

ODD_VALUES = [
    *(None, True, -1, 0, 10**400, 1e308, float("nan"), float("inf"), [], {}, [[]], [None], [{}], {"type": []}),
    *("", " ", "\0", "\ud800", "9" * 5000, "none", "{{", "{{ item }}", "{{ nodes.a.output }}", "~x", "../x", "a" * 300),
]
_ODD_NUMBERS = ["0", "0001", "-1", "99", "9999", "1e9", "1.", "9" * 10, "9" * 20, "9" * 400, "9" * 5000, "\u0663"]
_TEMPLATES = [
    "{{ inputs.list | map('string') | join(', ') | upper | center(20) | indent(2) | wordwrap(5) }}",
    "{% for a in range(inputs.count) %}{{ loop.index * 2 ** 3 // 1 % 5 }}{% else %}x{% endfor %}",
    "{{ (nodes.run-tests.output | fromjson).items | batch(2) | list | tojson }}",
    "{% set n = namespace(a=[]) %}{% macro m(x) %}{{ m(x) }}{% endmacro %}{{ m(1) if inputs.on }}",
    "{{ '%s %5d' | format(inputs.text, 1) ~ '{:>9}'.format(1.5e3 | round(1)) }}{# c #}{% raw %}{{{% endraw %}",
    "{{ dict(a=inputs.text.splitlines()[0:1] * 2) | dictsort is mapping or inputs.none | int(4) }}",
]


FILES = {
    "loader": ["flow.yaml"],
    "settings": [".sandrun/settings.yaml"],
    "cases": ["flow.test.yaml", "flow.yaml"],
    "used": ["flow.yaml", "lib/a.yaml", "lib/b.yaml", "lib/p.md", "lib/q.md", "r.md"],
}
"""The targets that read YAML, and their files. In any target's input, a null byte parts one file from the next."""

_SETTINGS = """
defaults: {agent: [claude, mine], model: big, effort: high, timeout: 10m, permissions: edit}
budget: {tokens: 1000}
limits: {claude: {max_parallel: 4, per_minute: 20}}
secrets: [A]
not_secrets: B
providers: {mine: {command: [mine, --print], format: claude}}
"""
_USED = [
    """
inputs: {who: {default: claude}, rounds: {type: integer, default: 2}}
nodes:
  first: {uses: lib/a.yaml, with: {who: "{{ inputs.who }}", rounds: "{{ inputs.rounds }}"}}
  each: {uses: lib/b.yaml, for_each: [1, 2], with: {text: "{{ item }} {{ nodes.first.output }}"}, worktree: true}
""",
    """
inputs: {who: {}, rounds: {type: integer}}
nodes:
  ask: {agent: "{{ inputs.who }}", prompt_file: p.md, repeat: {max: "{{ inputs.rounds }}"}}
  inner: {uses: b.yaml, with: {text: x}, on_error: continue}
output: "{{ nodes.ask.output }}"
""",
    "inputs: {text: {}}\nnodes: {say: {value: '{{ inputs.text }}'}}\nfinally: {tidy: {run: 'true'}}",
    "Do it. {%- include 'q.md' -%} {# {% include 'p.md' %} #}{% raw %}{% include 'x' %}{% endraw %}{{ '%}' }}",
    '{% set a = 1 %}{% if inputs.who %}{% include "../r.md" %}{% endif %} {',
    "Be brief, {{ inputs.who }}.",
]
_RESETS = [
    "You've hit your usage limit. Try again at Jan 3rd, 2031 4:05 PM.",
    "You've hit your usage limit. Upgrade, or try again at 4:05 AM.",
    "rate limit exceeded: Please try again in 1.5s.",
    '429 {"type": "usage_limit_reached", "resets_at": 1925000000}',
    "Too many requests. Try again in ~12 min30s.",
    "Attempt 1 failed: Your quota will reset after 1h2m3.5s.\nRetrying after 5000ms...",
    "Error when talking to Gemini API TerminalQuotaError: x\n  status: 429,\n  retryDelayMs: 1200.5,\n}",
    *("120", "1925000000.5", "Wed, 01 Jan 2031 07:28:00 GMT", "1 Jan 31 07:28 +0100"),
]
_WINDOWS = {name: {"used_percent": 100, "resets_at": 1925000000} for name in ("primary", "secondary")}
_CODEX_SESSION = [
    {"type": "token_count", "info": {"total_token_usage": {"input_tokens": 5}}, "rate_limits": _WINDOWS},
    {"type": "task_complete", "error": {"codex_error_info": "rate_limit_exceeded"}},
]
_EXPORTED = """
nodes:
  work:
    worktree: true
    nodes:
      commit: {run: 'for n in 500 501; do seq $n > a; git add a; git commit -qm $n; done; echo b > b; ln -s b c'}
      ask: {ask: Go on?}
  note: {run: 'echo $PWD | tee new "$SANDRUN_ARTIFACTS/new"; false', on_error: continue}
"""


def seeds_for(target):
    match target:
        case "templates":
            return list(map(_joined, _TEMPLATES))
        case "loader":
            return _examples() + [file.read_bytes() for file in sorted(WORKFLOWS.glob("*.yaml"))]
        case "settings":
            shared = ({key: each[key] for key in Settings.keys() if key in each} for each in _example_mappings())  # noqa: SIM118
            return [_joined(_SETTINGS), *(yaml.safe_dump(each).encode() for each in shared if each)]
        case "used":
            return [_joined(*_USED)]
        case "cases":
            files = sorted(WORKFLOWS.glob("*.test.yaml"))
            return [
                _joined(file.read_text(), file.with_name(file.name.replace(".test", "")).read_text()) for file in files
            ]
        case "resets":
            session = "".join(json.dumps({"timestamp": "2031", "payload": each}) + "\n" for each in _CODEX_SESSION)
            return [_joined(message, session) for message in _RESETS]
        case "archive" | "bundle":
            return _exported()[target]
        case "transcripts":
            logs = [(cli, each["stdout"]) for cli in CLIS for each in _recordings(cli)[::4]]
            given = {"argv": ["cli", "-p"], "env": {"A": "b"}, "cwd": "/project"}
            return [_joined(json.dumps({**given, "format": name}), log) for cli, log in logs for name in (cli, None)]
    return [_joined(each["stdout"], each["stderr"]) for each in _recordings(target)]


def _joined(*parts):
    return "\0".join(parts).encode(errors="replace")


def _examples():
    manual = "".join(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))
    return [block.encode() for block in re.findall(r"(?ms)^```yaml\n(.*?)^```$", manual)]


def _example_mappings():
    for example in _examples():
        with suppress(yaml.YAMLError):
            if isinstance(parsed := yaml.load(example, yaml.CSafeLoader), dict):
                yield parsed


def _recordings(cli):
    return [json.loads(file.read_text()) for file in sorted((FIXTURES / "transcripts" / cli).glob("*.json"))]


@cache
def _exported():
    """From a real run, so that the seeds keep up with the format."""
    with tempfile.TemporaryDirectory() as folder, closing(Project(Path(folder))) as project:
        project.init_git()
        project.write("flow.yaml", _EXPORTED)
        project.shell("sandrun run flow.yaml; sandrun export last -o run.zip").exits(0)
        with zipfile.ZipFile(file := project.dir / "run.zip") as zipped:
            manifest = json.dumps(json.loads(zipped.read("manifest.json")))
            parts = _joined(manifest, zipped.read("record/events.jsonl").decode())
            return {"archive": [file.read_bytes(), parts], "bundle": [zipped.read("commits.bundle")]}


def _changed(value, chance):
    """`value` with one of its parts replaced by an odd value or by another of its parts."""
    slots, holders = [], [value]
    for holder in holders:
        if isinstance(holder, dict | list) and len(slots) < 2000:
            for key in holder if isinstance(holder, dict) else range(len(holder)):
                slots.append((holder, key))
                holders.append(holder[key])
    holder, key = chance.choice(slots)
    holder[key] = json.loads(json.dumps(chance.choice(ODD_VALUES if chance.random() < 0.7 else holders)))
    return value


def reshaped(target, data, chance):
    """None if `data` has lost its shape."""
    parts = data.split(b"\0")
    at = chance.randrange(len(parts))
    with suppress(Exception):
        if target in FILES:
            changed = _changed(yaml.load(parts[at], yaml.CSafeLoader), chance)
            parts[at] = yaml.safe_dump(changed, sort_keys=False).encode()
        else:
            parts[at] = _with_a_changed_line(parts[at], chance)
        return b"\0".join(parts)
    return None


def _with_a_changed_line(text, chance):
    """A line of JSON gets an odd value, and any other an odd number."""
    lines = text.split(b"\n")
    at = chance.randrange(len(lines))
    try:
        lines[at] = json.dumps(_changed(json.loads(lines[at]), chance)).encode()
    except (ValueError, IndexError):
        start, end = chance.choice(list(re.finditer(rb"\d+", lines[at]))).span()
        lines[at] = lines[at][:start] + chance.choice(_ODD_NUMBERS).encode() + lines[at][end:]
    return b"\n".join(lines)

"""Where fuzzing starts, and mutations that keep the shape of YAML or JSON."""

import json
import re
from contextlib import suppress

import yaml

from tests.support.project import FIXTURES, ROOT, WORKFLOWS

ODD_VALUES = [
    *(None, True, -1, 0, 10**400, 1e308, float("nan"), float("inf"), [], {}, [[]], [None], [{}], {"type": []}),
    *("", " ", "\0", "\ud800", "9" * 5000, "none", "{{", "{{ item }}", "{{ nodes.a.output }}", "~x", "../x", "a" * 300),
]
_TEMPLATES = [
    "{{ inputs.list | map('string') | join(', ') | upper | center(20) | indent(2) | wordwrap(5) }}",
    "{% for a in range(inputs.count) %}{{ loop.index * 2 ** 3 // 1 % 5 }}{% else %}x{% endfor %}",
    "{{ (nodes.run-tests.output | fromjson).items | batch(2) | list | tojson }}",
    "{% set n = namespace(a=[]) %}{% macro m(x) %}{{ m(x) }}{% endmacro %}{{ m(1) if inputs.on }}",
    "{{ '%s %5d' | format(inputs.text, 1) ~ '{:>9}'.format(1.5e3 | round(1)) }}{# c #}{% raw %}{{{% endraw %}",
    "{{ dict(a=inputs.text.splitlines()[0:1] * 2) | dictsort is mapping or inputs.none | int(4) }}",
]


def seeds_for(target):
    if target == "templates":
        return [source.encode() for source in _TEMPLATES]
    if target == "loader":
        manual = "".join(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))
        examples = [block.encode() for block in re.findall(r"(?ms)^```yaml\n(.*?)^```$", manual)]
        return examples + [file.read_bytes() for file in sorted(WORKFLOWS.glob("*.yaml"))]
    recordings = (json.loads(file.read_text()) for file in sorted((FIXTURES / "transcripts" / target).glob("*.json")))
    return [f"{each['stdout']}\0{each['stderr']}".encode(errors="replace") for each in recordings]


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
    with suppress(Exception):
        if target == "loader":
            return yaml.safe_dump(_changed(yaml.load(data, yaml.CSafeLoader), chance), sort_keys=False).encode()
        lines = data.split(b"\n")
        at = chance.randrange(len(lines))
        lines[at] = json.dumps(_changed(json.loads(lines[at]), chance)).encode()
        return b"\n".join(lines)
    return None

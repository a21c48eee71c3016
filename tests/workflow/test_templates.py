import random
from functools import partial

import pytest

from sandrun.workflow.templates import Renderer, Templates

DATA = {"items": [1, 2], "name": "a", "none": None}


def evaluate(project, templates):
    """Each template's value, or its error."""
    nodes = {"the-data": {"value": DATA}, "step-1": {"run": "echo false"}}
    nodes |= {f"t{index}": {"value": template, "on_error": "continue"} for index, template in enumerate(templates)}
    ran = project.run({"inputs": {"n": {"type": "integer", "default": 5}}, "nodes": nodes}).exits(0)
    return [node["error"]["message"] if node["error"] else node["output"] for node in list(ran.nodes.values())[2:]]


def test_values_keep_their_type_alone_and_are_json_inside_text(project):
    cases = {
        "{{ nodes.the-data.output.items }}": [1, 2],
        "{{ nodes.the-data.output }}\n": DATA,
        "{{ nodes.step-1.output }}": "false",
        "{{ inputs.n-1 }}": 4,
        "is {{ nodes.the-data.output }}": 'is {"items": [1, 2], "name": "a", "none": null}',
        "lazy {{ [1, 2] | map('string') }} {{ true }}": 'lazy ["1", "2"] true',
        "{{ range(3) | select }}": [1, 2],
        "{{ [1, 2] | join(d='-') }}": "1-2",
        "{{ 'is ' ~ ['a'] ~ true }}": 'is ["a"]true',
        "{% for key, _ in {'a': 1}.items() %}{{ key }}{% endfor %}": "a",
        "{{ '{\"a\": 1}' | fromjson }}": {"a": 1},
        "{{ env.NOT_SET | default('else') }}": "else",
        "nodes.the-data {{ 'nodes.the-data' }} {{ nodes.the-data.success }}": "nodes.the-data nodes.the-data true",
        "{% raw %}{{ kept }}{% endraw %}{{ 'x' if false }}": "{{ kept }}",
    }
    assert dict(zip(cases, evaluate(project, cases), strict=True)) == cases


def test_a_missing_value_is_an_error_never_empty_or_false(project):
    cases = {
        "{{ env.NOT_SET }}": "the environment variable NOT_SET is not set",
        "a {{ nodes.the-data.output.nope }}": "there is no key `nope`; the keys are: items, name, none",
        "{{ [nodes.the-data.output.nope] }}": "no key `nope`",
        "{% if nodes.the-data.output.nope %}x{% endif %}": "no key `nope`",
        "{{ nodes.the-data.output.nope is none }}": "no key `nope`",
        "{{ nodes.the-data.output.keys }}": "no key `keys`",
        "{{ [{'a': 1}, {}] | map(attribute='a') | join }}": "no key `a`",
        "{{ nodes.step-1.output.verdict }}": "use `| fromjson`",
        "{{ nodes.step-1.output.title }}": "a method, not data",
        "{{ 'many' | int }}": "not a whole number",
        "{{ ''.__class__ }}": "unsafe",
        "{{ 1 / 0 }}": "division by zero",
    }
    for (template, message), got in zip(cases.items(), evaluate(project, cases), strict=True):
        assert message in str(got), template


@pytest.mark.parametrize(
    ("when", "status"),
    [
        ("inputs.n > 1", "succeeded"),
        ("{{ inputs.n > 9 }}", "skipped"),
        (False, "skipped"),
        ("not (1 == 2)\n", "succeeded"),
    ],
)
def test_a_condition_is_a_bare_expression_or_a_template(project, when, status):
    workflow = {"inputs": {"n": {"type": "integer", "default": 5}}, "nodes": {"a": {"when": when, "value": 1}}}
    assert project.run(workflow).exits(0).statuses == {"a": status}


def test_a_condition_that_gives_text_stops_the_run_whatever_the_strategy(project):
    workflow = """
        nodes:
          says: {run: echo false}
          group:
            on_error: continue
            nodes:
              a: {when: nodes.says.output, run: mark a, on_error: continue}
    """
    ran = project.run(workflow).exits(1)
    assert "must give true or false, but gave the text 'false'" in ran.error["message"]
    assert project.marks == []


def render(source):
    return Renderer(Templates(["a-b"]), {"inputs": {"a-b": 5}, "item": 7}).text(source, "prompt")


@pytest.mark.parametrize(
    "text",
    [
        "Check ${#files[@]} first. DELETE NOTHING. Strip with ${line%%#}.",
        "${# } and ${#} and ${#-} #}",
        "## Title {#anchor} and {#if open}x{/if} {#}",
        "{# never closed, 100%} }} #",
        "{# opened, then ${x%#}",
        "a\r\nb\rc\x1c#{\x1c#\x1c\x1d\n",
    ],
)
def test_text_that_is_not_jinja_stays_as_it_is(text):
    assert render(text) == text
    assert render(f"{{{{ inputs.a-b }}}} {text} {{{{ item }}}}") == f"5 {text} 7"
    assert render(f"{{% raw %}}{text}{{% endraw %}}") == text


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("a{# note #}b {#- note\n -#} c", "abc"),
        ("${#a} {# {#b} {{ c }} #}d", "${#a} d"),
        ("{{ '{#a#}' }} {{ 'a\r\n' | replace('\r', '') }}", "{#a#} a\n"),
        ("${{ item }} ${{ inputs.a-b | string }} {{ '$' }}{{ inputs.a-b }}", "$7 $5 $5"),
        ("{% for price in [1] %}${{ price }}{% endfor %}", "$1"),
        ("{% raw %}${{ env.A }} {{1, 2}}{% endraw %} {{ 1 }} {{ '{{' }}", "${{ env.A }} {{1, 2}} 1 {{"),
    ],
)
def test_jinja_beside_such_text_works(source, text):
    assert render(source) == text


@pytest.mark.parametrize(
    "source", ["a: ${{ env.REGION }}", "${{inputs.run}}", "${{ true }}", "int a[1][2] = {{1, 2}};", r"f'\d{{3}}'"]
)
def test_braces_that_may_be_another_languages_are_refused(source):
    with pytest.raises(ValueError, match=r"GitHub Actions|lose its braces"):
        Templates([]).reads(source)


def test_a_plain_template_is_read_as_jinja_would_read_it():
    chance = random.Random(7)
    words = ["nodes", "item", "inputs", "a-b", "a-c", "a-", "if", "_x", "0", "é", "output"]
    texts = ["", " ", "$", "{", "}", "}}", "{#", "#}", "%}", "\r\n", "\x1c", "-", "x.y"]

    def outcome(reading):
        try:
            return reading()
        except ValueError as error:
            return str(error)

    def piece():
        chain = ".".join([chance.choice(words[:4]), *chance.choices(words, k=chance.randrange(3))])
        return chance.choice(texts) + chance.choice(["{{%s}}", "{{ %s }}"]) % chain + chance.choice(texts)

    for _ in range(1500):
        source, templates = "".join(piece() for _ in range(chance.randint(1, 2))), Templates(["a-b"])
        assert outcome(partial(templates.reads, source)) == outcome(lambda: templates.compile(source).reads)  # noqa: B023

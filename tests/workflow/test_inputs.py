import codecs

import pytest

WORKFLOW = """
    inputs:
      text:
      count: {type: integer, default: 1}
      ratio: {type: number, default: 0.5}
      flag: {type: boolean, default: false}
      data: {type: json, default: {a: [1]}}
      size: {choices: [1, large], default: 1}
    nodes:
      all: {value: "{{ inputs }}"}
"""


def flags(*assignments):
    return [word for assignment in assignments for word in ("-i", assignment)]


def test_defaults_have_their_declared_types(project):
    expected = {"text": "", "count": 1, "ratio": 0.5, "flag": False, "data": {"a": [1]}, "size": "1"}
    assert project.run(WORKFLOW, *flags("text=")).exits(0).output == expected


def test_values_are_read_from_flags_and_files(project):
    (project.dir / "count.txt").write_bytes(codecs.BOM_UTF8 + b"42\r\n")
    given = flags("text=@@a=b", "count=@count.txt", "ratio=2", "flag=yes", "data=[null]", "size=large")
    expected = {"text": "@a=b", "count": 42, "ratio": 2, "flag": True, "data": [None], "size": "large"}
    assert project.run(WORKFLOW, *given).exits(0).output == expected


def test_true_is_not_the_choice_1(project):
    workflow = "inputs: {n: {type: json, choices: [1, 2]}}\nnodes: {a: {value: 1}}"
    assert "is not one of 1, 2" in project.run(workflow, "-i", "n=true").exits(2).err


def test_all_wrong_inputs_are_refused_at_once(project):
    ran = project.run(WORKFLOW, *flags("txet=a", "count=1.5", "ratio=nan", "flag=2", "data=NaN", "size=small")).exits(2)
    for message in (
        "did you mean `text`?",
        "`text` is missing; pass -i text=VALUE",
        "'1.5' is not a whole number",
        "'nan' is not a number",
        "'2' is not true or false",
        "is not JSON",
        "'small' is not one of 1, large",
    ):
        assert message in ran.err


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["text"], "NAME=VALUE"),
        (["text=a", "text=b"], "given twice"),
        (["text=@nope"], "No such file"),
        (["text=@~no-such-user/nope"], "No such file"),
        (["text=@/dev/zero"], "16 MiB"),
    ],
)
def test_a_malformed_input_is_refused(project, assignments, message):
    assert message in project.run(WORKFLOW, *flags(*assignments)).exits(2).err

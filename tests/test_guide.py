"""`sandrun guide` is short, is the manual's own page, and has examples that pass their cases."""

import re

import pytest

from sandrun import errors
from tests.support.project import ROOT


def test_the_guide_is_one_short_page_of_the_manual(project):
    page = project.sandrun("guide").exits(0).out
    assert (ROOT / "docs/guide.md").samefile(ROOT / "sandrun/guide.md")
    assert page == (ROOT / "docs/guide.md").read_text() and len(page.split()) <= 2500
    assert set(re.findall(r"\w+Error", page)) <= set(vars(errors))


@pytest.mark.slow
def test_each_workflow_in_it_is_valid_and_passes_the_cases_below_it(project):
    blocks = re.findall(r"(?ms)^```yaml\n(.*?)^```$", project.sandrun("guide").out)
    files = []
    for number, (workflow, cases) in enumerate(zip(blocks[::2], blocks[1::2], strict=True)):
        files.append(project.write(f"example-{number}.yaml", workflow))
        project.write(f"example-{number}.test.yaml", cases)
    assert len(files) == 5 and "warning" not in project.sandrun("validate", *files).exits(0).err
    project.sandrun("test").exits(0)

"""docs/testing.md tells the truth."""

from sandrun.testing import models
from tests.test_docs import blocks, in_code, page


def test_its_example_passes(project):
    for name, text in zip(("fix.yaml", "fix.test.yaml"), blocks(page("testing"), "yaml"), strict=True):
        project.write(name, text)
    assert project.sandrun("test").exits(0).out.endswith("2 cases: 2 passed, 0 failed\n")


def test_it_has_every_key():
    sections = [each for each in models.YamlModel.__subclasses__() if each.__module__ == models.__name__]
    assert sections and {key for each in sections for key in each.keys()} - in_code("testing") == set()  # noqa: SIM118

"""Runs `sandrun test` on a workflow and its cases."""

import textwrap


def run_cases(project, workflow, cases, *flags, **options):
    """`cases` is what stands under the key of that name, from line 2 on."""
    project.write("flow.yaml", workflow)
    project.write("flow.test.yaml", "cases:\n" + textwrap.indent(textwrap.dedent(cases).lstrip("\n"), "  "))
    return project.sandrun("test", *flags, **options)


def all_pass(project, workflow, cases, **options):
    ran = run_cases(project, workflow, cases, **options)
    assert ran.code == 0 and " 0 failed" in ran.out and not ran.err, ran.out + ran.err
    return ran.out


def failures(ran):
    """By name, what each failed case says, on one line."""
    parts = (part.partition(" (flow.test.yaml:") for part in ran.exits(1).out.split("  FAILED ")[1:])
    return {name: " ".join(rest.partition("\n  ok ")[0].split()[1:]) for name, _, rest in parts}

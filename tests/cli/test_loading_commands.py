import inspect
import re
import sys

import pytest

from sandrun.cli.app import _COMMANDS, load_command


def test_the_list_of_commands_quotes_the_help_of_each():
    for name, command in _COMMANDS.items():
        assert inspect.getdoc(load_command(name)).splitlines()[0] == command.summary


@pytest.mark.parametrize("arguments", ["--help", "runs", "show last", "logs last"])
def test_help_and_the_commands_that_read_records_load_no_engine(project, arguments):
    project.run({"nodes": {"a": {"run": "echo hi"}}}).exits(0)
    ran = project.command(sys.executable, "-v", "-m", "sandrun", *arguments.split()).exits(0)
    packages = set(re.findall(r"(?m)^import 'sandrun\.(\w+)", ran.err))
    assert "cli" in packages
    assert not packages & {"engine", "attempt", "nodes", "resume", "sandbox"}

"""The manual's GitHub Actions recipe, when its job is cancelled."""

import re
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest
import yaml

from tests.support.project import ROOT, wait_for

(RECIPE,) = re.findall(r"(?ms)^```yaml\n(# \.github/.*?)^```$", (ROOT / "docs/ci.md").read_text())
SCRIPTS = {step.get("name"): step.get("run") for step in yaml.safe_load(RECIPE)["jobs"]["fix"]["steps"]}
WORKFLOW = """
inputs: {issue: {}}
nodes:
  paid: {run: mark paid}
  long: {run: mark long; await go}
finally:
  tidy: {run: mark tidy}
"""


def start_step(project, name, **env):
    script = project.side / f"{name}.sh"
    script.write_text(SCRIPTS[name])
    return project.start("bash", "-e", script, env={"ISSUE": "7", "RUNNER_TEMP": str(project.side), **env})


def cancel(step):
    """Does as the runner of Actions: it signals only the step's own process, twice, and then kills the tree."""
    for number, seconds in ((signal.SIGINT, 7.5), (signal.SIGTERM, 2.5)):
        step.send_signal(number)
        with suppress(subprocess.TimeoutExpired):
            return step.wait(seconds)
    for process in psutil.Process(step.pid).children(recursive=True):
        process.kill()
    step.kill()
    return step.wait()


@pytest.mark.slow
def test_a_cancelled_job_cleans_up_and_its_next_try_resumes(project):
    project.program("jq", "cat > /dev/null; false")  # No run here has succeeded when the step asks.
    project.write("fix.yaml", WORKFLOW)
    step = start_step(project, "Run")
    wait_for(lambda: "long" in project.marks)
    code = cancel(step)
    exported = project.finish(start_step(project, "Export"))
    project.flip("go")
    assert (code, exported.code, project.take_marks()) == (-signal.SIGINT, 0, ["paid", "long", "tidy"])

    for name in ("Import", "Run"):
        project.finish(start_step(project, name, SANDRUN_HOME=str(project.side / "next"))).exits(0)
    assert project.marks == ["long", "tidy"]

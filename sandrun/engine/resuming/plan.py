# SHIM
# ruff: noqa
# fmt: off
from sandrun.resume.planner.plan import ResumePlan as ResumePlan  # SHIM
from sandrun.resume.planner.plan import plan_resume as plan_resume  # SHIM
from sandrun.resume.planner.plan import Verdicts as Verdicts  # SHIM

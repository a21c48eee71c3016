# SHIM
# ruff: noqa
# fmt: off
from sandrun.attempt.dry_run import plan_run as plan_run  # SHIM
from sandrun.attempt.dry_run import PlannedNode as PlannedNode  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.trees import plan_branches as plan_branches  # SHIM
from sandrun.archive.trees import Tips as Tips  # SHIM

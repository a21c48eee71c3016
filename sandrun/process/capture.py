# SHIM
# ruff: noqa
# fmt: off
from sandrun.process.spawn import CapturedOutput as CapturedOutput  # SHIM
from sandrun.process.spawn import capture as capture  # SHIM

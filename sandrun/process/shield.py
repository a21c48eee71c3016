# SHIM
# ruff: noqa
# fmt: off
from sandrun.process.loop import outlast_cancellation as outlast_cancellation  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.engine.call_admission import Gate as Gate  # SHIM

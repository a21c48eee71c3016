# SHIM
# ruff: noqa
# fmt: off
from sandrun.masking.credentials import Flow as Flow  # SHIM

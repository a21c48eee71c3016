# SHIM
# ruff: noqa
# fmt: off
from sandrun.providers.transcript import describe_exit as describe_exit  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.providers.base import interactive_argv as interactive_argv  # SHIM

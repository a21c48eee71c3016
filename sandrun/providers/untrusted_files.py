# SHIM
# ruff: noqa
# fmt: off
from sandrun.providers.cli_home import read_part as read_part  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.paths import walk as walk  # SHIM

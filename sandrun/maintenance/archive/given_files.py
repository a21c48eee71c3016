# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.record import check_given as check_given  # SHIM
from sandrun.archive.record import _Given as _Given  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.record import check_given as check_given  # SHIM

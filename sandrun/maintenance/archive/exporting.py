# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.exporting import export_run as export_run  # SHIM
from sandrun.archive.exporting import Exported as Exported  # SHIM

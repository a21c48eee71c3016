# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.importing import import_run as import_run  # SHIM
from sandrun.archive.importing import Imported as Imported  # SHIM

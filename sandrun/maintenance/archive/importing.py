# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.importing import import_run as import_run  # SHIM
from sandrun.archive.importing import Imported as Imported  # SHIM
from sandrun.archive.importing import _Importer as _Importer  # SHIM
from sandrun.archive.importing import _remove_if_empty as _remove_if_empty  # SHIM
from sandrun.archive.importing import _root_for as _root_for  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.exporting import export_run as export_run  # SHIM
from sandrun.archive.exporting import _is_repository as _is_repository  # SHIM
from sandrun.archive.exporting import _PARTS as _PARTS  # SHIM
from sandrun.archive.exporting import _ENV_FILE as _ENV_FILE  # SHIM
from sandrun.archive.exporting import Exported as Exported  # SHIM
from sandrun.archive.exporting import _MADE_AS_NEEDED as _MADE_AS_NEEDED  # SHIM
from sandrun.archive.exporting import _Packer as _Packer  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.commits import _lines as _lines  # SHIM
from sandrun.archive.commits import _limit_passed_by as _limit_passed_by  # SHIM
from sandrun.archive.commits import open_bundle as open_bundle  # SHIM
from sandrun.archive.commits import Bundled as Bundled  # SHIM
from sandrun.archive.commits import _object_format as _object_format  # SHIM
from sandrun.archive.commits import present as present  # SHIM
from sandrun.archive.commits import write_bundle as write_bundle  # SHIM
from sandrun.archive.commits import _borrowing_from as _borrowing_from  # SHIM

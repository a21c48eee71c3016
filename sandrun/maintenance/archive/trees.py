# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.trees import _files_of as _files_of  # SHIM
from sandrun.archive.trees import _is_file_or_link as _is_file_or_link  # SHIM
from sandrun.archive.trees import ArrivingTree as ArrivingTree  # SHIM
from sandrun.archive.trees import unchanged_since as unchanged_since  # SHIM
from sandrun.archive.trees import _check_out as _check_out  # SHIM
from sandrun.archive.trees import require_short_list as require_short_list  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.trees import ArrivingTree as ArrivingTree  # SHIM
from sandrun.archive.trees import unchanged_since as unchanged_since  # SHIM
from sandrun.archive.trees import require_short_list as require_short_list  # SHIM

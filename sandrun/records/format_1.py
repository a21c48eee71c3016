# SHIM
# ruff: noqa
# fmt: off
from sandrun.records.journal import mark_as_newer as mark_as_newer  # SHIM
from sandrun.records.journal import _STATED as _STATED  # SHIM
from sandrun.records.journal import without_passing_changes as without_passing_changes  # SHIM

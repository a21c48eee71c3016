# SHIM
# ruff: noqa
# fmt: off
from sandrun.records.side_files import note_written as note_written  # SHIM
from sandrun.records.side_files import note_as_no_change as note_as_no_change  # SHIM
from sandrun.records.side_files import written_files as written_files  # SHIM

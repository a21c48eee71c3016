# SHIM
# ruff: noqa
# fmt: off
from sandrun.records.side_files import note_wait as note_wait  # SHIM
from sandrun.records.side_files import seconds_waited as seconds_waited  # SHIM

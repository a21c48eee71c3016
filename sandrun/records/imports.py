# SHIM
# ruff: noqa
# fmt: off
from sandrun.records.side_files import Origin as Origin  # SHIM
from sandrun.records.side_files import read_import_note as read_import_note  # SHIM
from sandrun.records.side_files import ImportNote as ImportNote  # SHIM

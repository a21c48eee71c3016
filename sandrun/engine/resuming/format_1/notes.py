# SHIM
# ruff: noqa
# fmt: off
from sandrun.resume.format_1.notes import TreeNote as TreeNote  # SHIM
from sandrun.resume.format_1.notes import last_notes as last_notes  # SHIM
from sandrun.resume.format_1.notes import read_notes as read_notes  # SHIM

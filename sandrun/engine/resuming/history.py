# SHIM
# ruff: noqa
# fmt: off
from sandrun.resume.history import TreeHistory as TreeHistory  # SHIM
from sandrun.resume.history import History as History  # SHIM
from sandrun.resume.history import Record as Record  # SHIM
from sandrun.resume.history import edits_of as edits_of  # SHIM

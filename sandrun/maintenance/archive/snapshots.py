# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.snapshots import list_present as list_present  # SHIM
from sandrun.archive.snapshots import Contents as Contents  # SHIM
from sandrun.archive.snapshots import plain_sorter as plain_sorter  # SHIM
from sandrun.archive.snapshots import list_recorded as list_recorded  # SHIM
from sandrun.archive.snapshots import Listing as Listing  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.git.merging import leave_dropped_commits as leave_dropped_commits  # SHIM
from sandrun.git.merging import note_fork as note_fork  # SHIM
from sandrun.git.merging import note_merge as note_merge  # SHIM
from sandrun.git.merging import noted_fork as noted_fork  # SHIM

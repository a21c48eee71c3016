# SHIM
# ruff: noqa
# fmt: off
from sandrun.git.steps import noted_in_worktree as noted_in_worktree  # SHIM
from sandrun.git.steps import remove_stale_locks as remove_stale_locks  # SHIM

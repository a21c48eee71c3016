# SHIM
# ruff: noqa
# fmt: off
from sandrun.git.committing import sign_new_commits as sign_new_commits  # SHIM
from sandrun.git.committing import signs_commits as signs_commits  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.attempt.runner import AttemptRunner as AttemptRunner  # SHIM

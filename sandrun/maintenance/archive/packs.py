# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.commits import past_a_limit as past_a_limit  # SHIM

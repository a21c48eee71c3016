# SHIM
# ruff: noqa
# fmt: off
from sandrun.masking.spellings import Needles as Needles  # SHIM

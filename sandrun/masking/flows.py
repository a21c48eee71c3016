# SHIM
# ruff: noqa
# fmt: off
from sandrun.masking.credentials import _leaves as _leaves  # SHIM
from sandrun.masking.credentials import _parts as _parts  # SHIM
from sandrun.masking.credentials import _LONGEST_SEARCHED as _LONGEST_SEARCHED  # SHIM
from sandrun.masking.credentials import Flow as Flow  # SHIM
from sandrun.masking.credentials import _MAPPING_METHODS as _MAPPING_METHODS  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.masking.masker import T as T  # SHIM
from sandrun.masking.masker import change_text as change_text  # SHIM
from sandrun.masking.masker import Safe as Safe  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.masking.masker import T as T  # SHIM
from sandrun.masking.masker import _SAFE as _SAFE  # SHIM
from sandrun.masking.masker import _change_typed as _change_typed  # SHIM
from sandrun.masking.masker import change_text as change_text  # SHIM
from sandrun.masking.masker import _text_fields as _text_fields  # SHIM
from sandrun.masking.masker import _SAFE_IN_AN_ERROR as _SAFE_IN_AN_ERROR  # SHIM
from sandrun.masking.masker import Safe as Safe  # SHIM
from sandrun.masking.masker import _may_hold_text as _may_hold_text  # SHIM

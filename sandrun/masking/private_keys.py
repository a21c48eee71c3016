# SHIM
# ruff: noqa
# fmt: off
from sandrun.masking.free_text import key_lines as key_lines  # SHIM
from sandrun.masking.free_text import Span as Span  # SHIM

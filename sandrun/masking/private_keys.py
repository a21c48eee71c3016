# SHIM
# ruff: noqa
# fmt: off
from sandrun.masking.free_text import _ends_a_line as _ends_a_line  # SHIM
from sandrun.masking.free_text import _is_full_line as _is_full_line  # SHIM
from sandrun.masking.free_text import key_lines as key_lines  # SHIM
from sandrun.masking.free_text import _BASE64 as _BASE64  # SHIM
from sandrun.masking.free_text import _LONGEST_KEY as _LONGEST_KEY  # SHIM
from sandrun.masking.free_text import _LONGEST_PREFIX as _LONGEST_PREFIX  # SHIM
from sandrun.masking.free_text import _is_of_a_private_key as _is_of_a_private_key  # SHIM
from sandrun.masking.free_text import _has_both_cases as _has_both_cases  # SHIM
from sandrun.masking.free_text import _base64_lines as _base64_lines  # SHIM
from sandrun.masking.free_text import _LINE_END as _LINE_END  # SHIM
from sandrun.masking.free_text import Span as Span  # SHIM
from sandrun.masking.free_text import _BOUNDARY as _BOUNDARY  # SHIM
from sandrun.masking.free_text import _FULL_LINE as _FULL_LINE  # SHIM

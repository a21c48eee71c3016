# SHIM
# ruff: noqa
# fmt: off
from sandrun.masking.spellings import _MANY as _MANY  # SHIM
from sandrun.masking.spellings import _BASE64 as _BASE64  # SHIM
from sandrun.masking.spellings import _ANCHOR_BYTES as _ANCHOR_BYTES  # SHIM
from sandrun.masking.spellings import _RUN as _RUN  # SHIM
from sandrun.masking.spellings import _unfinished_from as _unfinished_from  # SHIM
from sandrun.masking.spellings import Needles as Needles  # SHIM
from sandrun.masking.spellings import _FEW as _FEW  # SHIM
from sandrun.masking.spellings import _AS_RUNS as _AS_RUNS  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.commits import _DELTA_BY_OFFSET as _DELTA_BY_OFFSET  # SHIM
from sandrun.archive.commits import _measure as _measure  # SHIM
from sandrun.archive.commits import _HASH_BYTES as _HASH_BYTES  # SHIM
from sandrun.archive.commits import _NUMBER_BYTES as _NUMBER_BYTES  # SHIM
from sandrun.archive.commits import _pass_object as _pass_object  # SHIM
from sandrun.archive.commits import past_a_limit as past_a_limit  # SHIM
from sandrun.archive.commits import _PIECE_BYTES as _PIECE_BYTES  # SHIM
from sandrun.archive.commits import _DELTA_BY_NAME as _DELTA_BY_NAME  # SHIM
from sandrun.archive.commits import _number as _number  # SHIM
from sandrun.archive.commits import _inflate as _inflate  # SHIM

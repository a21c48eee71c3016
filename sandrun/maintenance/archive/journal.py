# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.record import Rewriter as Rewriter  # SHIM
from sandrun.archive.record import _room_in_a_line as _room_in_a_line  # SHIM
from sandrun.archive.record import lies_in as lies_in  # SHIM
from sandrun.archive.record import _resolves_in as _resolves_in  # SHIM
from sandrun.archive.record import _WITH_A_SNAPSHOT as _WITH_A_SNAPSHOT  # SHIM
from sandrun.archive.record import course_of as course_of  # SHIM
from sandrun.archive.record import _as_line as _as_line  # SHIM
from sandrun.archive.record import _parts_of as _parts_of  # SHIM
from sandrun.archive.record import _require as _require  # SHIM

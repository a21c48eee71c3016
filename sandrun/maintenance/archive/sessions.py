# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.record import _as_project as _as_project  # SHIM
from sandrun.archive.record import relocate_sessions as relocate_sessions  # SHIM
from sandrun.archive.record import is_portable_session as is_portable_session  # SHIM
from sandrun.archive.record import _PORTABLE as _PORTABLE  # SHIM

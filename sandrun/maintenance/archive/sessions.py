# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.record import relocate_sessions as relocate_sessions  # SHIM
from sandrun.archive.record import is_portable_session as is_portable_session  # SHIM

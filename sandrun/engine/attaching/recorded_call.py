# SHIM
# ruff: noqa
# fmt: off
from sandrun.attach import find_execution as find_execution  # SHIM
from sandrun.attach import RecordedCall as RecordedCall  # SHIM
from sandrun.attach import read_call as read_call  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.attach import find_execution as find_execution  # SHIM
from sandrun.attach import RecordedCall as RecordedCall  # SHIM
from sandrun.attach import _agent_of as _agent_of  # SHIM
from sandrun.attach import _is_within as _is_within  # SHIM
from sandrun.attach import _is_from as _is_from  # SHIM
from sandrun.attach import _is_call as _is_call  # SHIM
from sandrun.attach import read_call as read_call  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.engine.call_admission import Gate as Gate  # SHIM
from sandrun.engine.call_admission import _POLL_SECONDS as _POLL_SECONDS  # SHIM

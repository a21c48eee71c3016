# SHIM
# ruff: noqa
# fmt: off
from sandrun.breaker.tickets import _ASLEEP_SECONDS as _ASLEEP_SECONDS  # SHIM
from sandrun.breaker.tickets import WINDOW_SECONDS as WINDOW_SECONDS  # SHIM
from sandrun.breaker.tickets import Ticket as Ticket  # SHIM
from sandrun.breaker.tickets import _LOCK_SECONDS as _LOCK_SECONDS  # SHIM

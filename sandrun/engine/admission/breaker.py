# SHIM
# ruff: noqa
# fmt: off
from sandrun.breaker.circuit import PROBE_SECONDS as PROBE_SECONDS  # SHIM
from sandrun.breaker.circuit import FAILURES_TO_OPEN as FAILURES_TO_OPEN  # SHIM
from sandrun.breaker.circuit import _whole as _whole  # SHIM
from sandrun.breaker.circuit import _OUTAGES as _OUTAGES  # SHIM
from sandrun.breaker.circuit import _FORGOTTEN_SECONDS as _FORGOTTEN_SECONDS  # SHIM
from sandrun.breaker.circuit import _read as _read  # SHIM
from sandrun.breaker.circuit import open_breakers as open_breakers  # SHIM
from sandrun.breaker.circuit import Outage as Outage  # SHIM
from sandrun.breaker.circuit import _LOCK_SECONDS as _LOCK_SECONDS  # SHIM
from sandrun.breaker.circuit import _CLOCK_SKEW_SECONDS as _CLOCK_SKEW_SECONDS  # SHIM
from sandrun.breaker.circuit import Breaker as Breaker  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.breaker.circuit import PROBE_SECONDS as PROBE_SECONDS  # SHIM
from sandrun.breaker.circuit import FAILURES_TO_OPEN as FAILURES_TO_OPEN  # SHIM
from sandrun.breaker.circuit import open_breakers as open_breakers  # SHIM
from sandrun.breaker.circuit import Outage as Outage  # SHIM
from sandrun.breaker.circuit import Breaker as Breaker  # SHIM

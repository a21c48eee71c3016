# SHIM
# ruff: noqa
# fmt: off
from sandrun.breaker.tickets import WINDOW_SECONDS as WINDOW_SECONDS  # SHIM
from sandrun.breaker.tickets import Ticket as Ticket  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.breaker.account import Account as Account  # SHIM

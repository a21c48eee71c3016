# SHIM
# ruff: noqa
# fmt: off
from sandrun.breaker.refusals import BREAKER_REFUSAL as BREAKER_REFUSAL  # SHIM
from sandrun.breaker.refusals import is_turned_away as is_turned_away  # SHIM

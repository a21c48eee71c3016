# SHIM
# ruff: noqa
# fmt: off
from sandrun.breaker.refusals import BREAKER_REFUSAL as BREAKER_REFUSAL  # SHIM
from sandrun.breaker.refusals import _PROVIDERS_KINDS as _PROVIDERS_KINDS  # SHIM
from sandrun.breaker.refusals import _THE_RUNS_FAILURES as _THE_RUNS_FAILURES  # SHIM
from sandrun.breaker.refusals import is_turned_away as is_turned_away  # SHIM
from sandrun.breaker.refusals import _OBSTRUCTION as _OBSTRUCTION  # SHIM
from sandrun.breaker.refusals import is_items_fault as is_items_fault  # SHIM

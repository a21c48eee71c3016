# SHIM
# ruff: noqa
# fmt: off
from sandrun.attempt.worst_case import WorstCase as WorstCase  # SHIM
from sandrun.attempt.worst_case import worst_case as worst_case  # SHIM

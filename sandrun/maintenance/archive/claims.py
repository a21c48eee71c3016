# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.record import claim_idle_run as claim_idle_run  # SHIM

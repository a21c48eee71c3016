# SHIM
# ruff: noqa
# fmt: off
from sandrun.resume.relocation import Relocation as Relocation  # SHIM
from sandrun.resume.relocation import Grow as Grow  # SHIM

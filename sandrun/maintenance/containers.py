# SHIM
# ruff: noqa
# fmt: off
from sandrun.maintenance.clean import CleanedEngines as CleanedEngines  # SHIM
from sandrun.maintenance.clean import remove_images as remove_images  # SHIM
from sandrun.maintenance.clean import remove_containers as remove_containers  # SHIM

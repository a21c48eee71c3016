# SHIM
# ruff: noqa
# fmt: off
from sandrun.resume.definitions import inside as inside  # SHIM
from sandrun.resume.definitions import spec_as_data as spec_as_data  # SHIM
from sandrun.resume.definitions import Definitions as Definitions  # SHIM
from sandrun.resume.definitions import WORKER_KEYS as WORKER_KEYS  # SHIM

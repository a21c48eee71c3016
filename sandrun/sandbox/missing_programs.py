# SHIM
# ruff: noqa
# fmt: off
from sandrun.sandbox.programs import missing_mount_hint as missing_mount_hint  # SHIM

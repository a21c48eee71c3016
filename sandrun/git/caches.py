# SHIM
# ruff: noqa
# fmt: off
from sandrun.git.status import is_cache as is_cache  # SHIM

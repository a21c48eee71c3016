# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.record import Rewriter as Rewriter  # SHIM
from sandrun.archive.paths import lies_in as lies_in  # SHIM

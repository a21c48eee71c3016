# SHIM
# ruff: noqa
# fmt: off
from sandrun.attach import _as_the_file_says as _as_the_file_says  # SHIM
from sandrun.attach import declared_variables as declared_variables  # SHIM
from sandrun.attach import _with_rendered as _with_rendered  # SHIM

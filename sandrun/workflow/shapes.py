# SHIM
# ruff: noqa
# fmt: off
from sandrun.workflow.fields import Model as Model  # SHIM
from sandrun.workflow.fields import ValidationContext as ValidationContext  # SHIM
from sandrun.workflow.fields import validate_shape as validate_shape  # SHIM

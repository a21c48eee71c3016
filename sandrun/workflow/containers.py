# SHIM
# ruff: noqa
# fmt: off
from sandrun.workflow.graph import containerfile_of as containerfile_of  # SHIM
from sandrun.workflow.graph import sandbox_holder as sandbox_holder  # SHIM

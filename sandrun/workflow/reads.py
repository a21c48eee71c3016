# SHIM
# ruff: noqa
# fmt: off
from sandrun.workflow.checks import why_unreadable as why_unreadable  # SHIM
from sandrun.workflow.checks import ReadChecker as ReadChecker  # SHIM

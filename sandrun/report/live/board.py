# SHIM
# ruff: noqa
# fmt: off
from sandrun.report.board import whole_seconds as whole_seconds  # SHIM
from sandrun.report.board import Spending as Spending  # SHIM
from sandrun.report.board import Row as Row  # SHIM
from sandrun.report.board import Board as Board  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.attempt.preflight import load_checked as load_checked  # SHIM
from sandrun.attempt.preflight import clis_needed as clis_needed  # SHIM
from sandrun.attempt.preflight import missing_programs as missing_programs  # SHIM
from sandrun.attempt.preflight import workflow_warnings as workflow_warnings  # SHIM
from sandrun.attempt.preflight import unsupported_clis as unsupported_clis  # SHIM
from sandrun.attempt.preflight import check_arguments as check_arguments  # SHIM

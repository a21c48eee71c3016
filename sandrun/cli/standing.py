# SHIM
# ruff: noqa
# fmt: off
from sandrun.cli.retry import BackoffOption as BackoffOption  # SHIM
from sandrun.cli.retry import MaxBackoffOption as MaxBackoffOption  # SHIM
from sandrun.cli.retry import MaxWaitOption as MaxWaitOption  # SHIM
from sandrun.cli.retry import StoredRecords as StoredRecords  # SHIM
from sandrun.cli.retry import make_policy as make_policy  # SHIM

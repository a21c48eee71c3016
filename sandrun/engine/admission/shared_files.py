# SHIM
# ruff: noqa
# fmt: off
from sandrun.breaker.shared_files import open_private as open_private  # SHIM
from sandrun.breaker.shared_files import FOLDER as FOLDER  # SHIM
from sandrun.breaker.shared_files import read_json as read_json  # SHIM
from sandrun.breaker.shared_files import write_json as write_json  # SHIM
from sandrun.breaker.shared_files import is_locked as is_locked  # SHIM
from sandrun.breaker.shared_files import exclusively as exclusively  # SHIM

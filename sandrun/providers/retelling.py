# SHIM
# ruff: noqa
# fmt: off
from sandrun.providers.replay import LogReplay as LogReplay  # SHIM
from sandrun.providers.replay import main_argument as main_argument  # SHIM
from sandrun.providers.replay import shortened as shortened  # SHIM
from sandrun.providers.replay import stream_format_of as stream_format_of  # SHIM
Retelling = LogReplay  # SHIM
gist = main_argument  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.attach import _OF_THE_TERMINAL as _OF_THE_TERMINAL  # SHIM
from sandrun.attach import Attachment as Attachment  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.attach import Attachment as Attachment  # SHIM

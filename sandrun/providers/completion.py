# SHIM
# ruff: noqa
# fmt: off
from sandrun.providers.answers import BLOCKED as BLOCKED  # SHIM
from sandrun.providers.answers import WINDOW as WINDOW  # SHIM
from sandrun.providers.answers import reason_for_being_blocked as reason_for_being_blocked  # SHIM
from sandrun.providers.answers import ends_with_signal as ends_with_signal  # SHIM
from sandrun.providers.answers import why_not_counted as why_not_counted  # SHIM

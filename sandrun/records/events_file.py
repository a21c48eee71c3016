# SHIM
# ruff: noqa
# fmt: off
from sandrun.records.journal import EventsFile as EventsFile  # SHIM

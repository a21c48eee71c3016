# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.commits import open_bundle as open_bundle  # SHIM
from sandrun.archive.commits import Bundled as Bundled  # SHIM
from sandrun.archive.commits import write_bundle as write_bundle  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.report.plans import as_tree as as_tree  # SHIM
from sandrun.report.plans import as_mermaid as as_mermaid  # SHIM
from sandrun.report.plans import Blocks as Blocks  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.manifest import Manifest as Manifest  # SHIM
from sandrun.archive.manifest import Commit as Commit  # SHIM
from sandrun.archive.manifest import Tree as Tree  # SHIM
from sandrun.archive.manifest import Inside as Inside  # SHIM
from sandrun.archive.manifest import Branch as Branch  # SHIM
from sandrun.archive.manifest import FORMAT as FORMAT  # SHIM
from sandrun.archive.manifest import Absolute as Absolute  # SHIM
from sandrun.archive.manifest import parse_manifest as parse_manifest  # SHIM
from sandrun.archive.manifest import ListedSnapshot as ListedSnapshot  # SHIM
from sandrun.archive.manifest import Content as Content  # SHIM

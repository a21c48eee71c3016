# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.commits import check_lfs_objects as check_lfs_objects  # SHIM
from sandrun.archive.commits import lfs_objects_in as lfs_objects_in  # SHIM
from sandrun.archive.commits import place_lfs_objects as place_lfs_objects  # SHIM

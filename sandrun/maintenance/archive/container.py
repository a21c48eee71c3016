# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.zip_file import open_archive as open_archive  # SHIM
from sandrun.archive.zip_file import LFS as LFS  # SHIM
from sandrun.archive.zip_file import Archive as Archive  # SHIM
from sandrun.archive.zip_file import begins_like_an_archive as begins_like_an_archive  # SHIM
from sandrun.archive.zip_file import BUNDLE as BUNDLE  # SHIM
from sandrun.archive.zip_file import write_archive as write_archive  # SHIM
from sandrun.archive.zip_file import MANIFEST as MANIFEST  # SHIM

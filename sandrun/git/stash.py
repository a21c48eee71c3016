# SHIM
# ruff: noqa
# fmt: off
from sandrun.git.rescue import Entry as Entry  # SHIM
from sandrun.git.rescue import entries as entries  # SHIM
from sandrun.git.rescue import changes_in as changes_in  # SHIM
from sandrun.git.rescue import put_back as put_back  # SHIM

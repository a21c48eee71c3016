# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.paths import is_inside as is_inside  # SHIM
from sandrun.archive.paths import folders_above as folders_above  # SHIM
from sandrun.archive.paths import moves_with_record as moves_with_record  # SHIM
from sandrun.archive.paths import refuse as refuse  # SHIM
from sandrun.archive.paths import is_commit as is_commit  # SHIM
from sandrun.archive.paths import PATH_BYTES as PATH_BYTES  # SHIM
from sandrun.archive.paths import is_content as is_content  # SHIM
from sandrun.archive.paths import is_branch as is_branch  # SHIM
from sandrun.archive.paths import link_stays_inside as link_stays_inside  # SHIM

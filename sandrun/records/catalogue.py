# SHIM
# ruff: noqa
# fmt: off
from sandrun.records.store import Catalogue as Catalogue  # SHIM
from sandrun.records.store import job_mark as job_mark  # SHIM
from sandrun.records.store import directory_mark as directory_mark  # SHIM
from sandrun.records.store import file_mark as file_mark  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.archive.zip_file import _BoundedFile as _BoundedFile  # SHIM
from sandrun.archive.zip_file import _IN_A_PART as _IN_A_PART  # SHIM
from sandrun.archive.zip_file import open_archive as open_archive  # SHIM
from sandrun.archive.zip_file import LFS as LFS  # SHIM
from sandrun.archive.zip_file import Archive as Archive  # SHIM
from sandrun.archive.zip_file import _BESIDE_THE_PARTS as _BESIDE_THE_PARTS  # SHIM
from sandrun.archive.zip_file import _AS_THEY_ARE as _AS_THEY_ARE  # SHIM
from sandrun.archive.zip_file import _past_a_limit_on_folders as _past_a_limit_on_folders  # SHIM
from sandrun.archive.zip_file import _damage_refused as _damage_refused  # SHIM
from sandrun.archive.zip_file import _is_link as _is_link  # SHIM
from sandrun.archive.zip_file import begins_like_an_archive as begins_like_an_archive  # SHIM
from sandrun.archive.zip_file import BUNDLE as BUNDLE  # SHIM
from sandrun.archive.zip_file import _past_a_limit as _past_a_limit  # SHIM
from sandrun.archive.zip_file import write_archive as write_archive  # SHIM
from sandrun.archive.zip_file import _ENTRY_BYTES as _ENTRY_BYTES  # SHIM
from sandrun.archive.zip_file import MANIFEST as MANIFEST  # SHIM

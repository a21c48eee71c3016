# SHIM
# ruff: noqa
# fmt: off
from sandrun.engine.sandboxing import record_sandbox as record_sandbox  # SHIM
from sandrun.engine.sandboxing import git_for as git_for  # SHIM
from sandrun.engine.sandboxing import for_work_in as for_work_in  # SHIM
from sandrun.engine.sandboxing import with_sandbox as with_sandbox  # SHIM
from sandrun.engine.sandboxing import sandbox_for as sandbox_for  # SHIM
from sandrun.engine.sandboxing import require_mountable as require_mountable  # SHIM

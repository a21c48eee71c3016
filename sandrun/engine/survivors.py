# SHIM
# ruff: noqa
# fmt: off
from sandrun.resume.survivors import _with_variables_of as _with_variables_of  # SHIM
from sandrun.resume.survivors import _marks as _marks  # SHIM
from sandrun.resume.survivors import _has_variables_of as _has_variables_of  # SHIM
from sandrun.resume.survivors import end_survivors as end_survivors  # SHIM
from sandrun.resume.survivors import _refuse_beside as _refuse_beside  # SHIM
from sandrun.resume.survivors import guard_processes as guard_processes  # SHIM
from sandrun.resume.survivors import _remove_containers as _remove_containers  # SHIM
from sandrun.resume.survivors import is_inside_run as is_inside_run  # SHIM
from sandrun.resume.survivors import _ARTIFACTS as _ARTIFACTS  # SHIM

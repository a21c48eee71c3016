# SHIM
# ruff: noqa
# fmt: off
from sandrun.workflow.settings import NO_PROJECT_MARK as NO_PROJECT_MARK  # SHIM
from sandrun.workflow.settings import Layer as Layer  # SHIM
from sandrun.workflow.settings import PROJECT_FOLDER as PROJECT_FOLDER  # SHIM
from sandrun.workflow.settings import settings_paths as settings_paths  # SHIM
from sandrun.workflow.settings import find_settings as find_settings  # SHIM
from sandrun.workflow.settings import add_settings as add_settings  # SHIM
from sandrun.workflow.settings import FoundSettings as FoundSettings  # SHIM

# SHIM
# ruff: noqa
# fmt: off
from sandrun.attempt.preparation import claim_run as claim_run  # SHIM
from sandrun.attempt.preparation import Past as Past  # SHIM
from sandrun.attempt.preparation import inline_workflow_of as inline_workflow_of  # SHIM
from sandrun.attempt.preparation import prepare_run as prepare_run  # SHIM
from sandrun.attempt.preparation import AttemptRequest as AttemptRequest  # SHIM
from sandrun.attempt.preparation import prepare_resume as prepare_resume  # SHIM
from sandrun.attempt.preparation import Preparation as Preparation  # SHIM
from sandrun.attempt.preparation import find_run as find_run  # SHIM

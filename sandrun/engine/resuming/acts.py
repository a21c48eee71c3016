# SHIM
# ruff: noqa
# fmt: off
from sandrun.resume.acts import plainly_acts as plainly_acts  # SHIM
from sandrun.resume.acts import is_act as is_act  # SHIM
from sandrun.resume.acts import second_act_refusal as second_act_refusal  # SHIM
from sandrun.resume.acts import must_act_once as must_act_once  # SHIM
from sandrun.resume.acts import is_reaction as is_reaction  # SHIM

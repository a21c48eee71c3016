# SHIM
# ruff: noqa
# fmt: off
from sandrun.engine.secrets import add_input_secrets as add_input_secrets  # SHIM
from sandrun.engine.secrets import add_declared_secrets as add_declared_secrets  # SHIM
from sandrun.engine.secrets import holds_own_secret as holds_own_secret  # SHIM
from sandrun.engine.secrets import add_env_secrets as add_env_secrets  # SHIM

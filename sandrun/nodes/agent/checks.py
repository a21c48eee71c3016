# SHIM
# ruff: noqa
# fmt: off
from sandrun.nodes.agent.spec import provider_problems as provider_problems  # SHIM
from sandrun.nodes.agent.spec import session_problems as session_problems  # SHIM
from sandrun.nodes.agent.spec import continues_last_round as continues_last_round  # SHIM

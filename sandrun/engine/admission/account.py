# SHIM
# ruff: noqa
# fmt: off
from sandrun.breaker.account import _access_settings as _access_settings  # SHIM
from sandrun.breaker.account import Account as Account  # SHIM
from sandrun.breaker.account import _slow_hash as _slow_hash  # SHIM
from sandrun.breaker.account import _content as _content  # SHIM
from sandrun.breaker.account import _ACCESS_VARIABLE as _ACCESS_VARIABLE  # SHIM
from sandrun.breaker.account import _subject as _subject  # SHIM
from sandrun.breaker.account import _login as _login  # SHIM
from sandrun.breaker.account import _ACCESS_ARGUMENT as _ACCESS_ARGUMENT  # SHIM
from sandrun.breaker.account import _OF_A_TERMINAL as _OF_A_TERMINAL  # SHIM
from sandrun.breaker.account import _REFRESH_TOKEN as _REFRESH_TOKEN  # SHIM
from sandrun.breaker.account import _SHORT_LIVED as _SHORT_LIVED  # SHIM
from sandrun.breaker.account import _ROUTES as _ROUTES  # SHIM
from sandrun.breaker.account import _without_renewals as _without_renewals  # SHIM
from sandrun.breaker.account import _ACCOUNT_ID as _ACCOUNT_ID  # SHIM
from sandrun.breaker.account import _ACCESS_SETTING as _ACCESS_SETTING  # SHIM

"""Keeps the user logged in while agent CLIs renew a subscription's tokens.

A refresh token works once. Whoever spends it gets the next one, and a second spender is refused. So the calls that find
a login due take turns (`turns.py`), and a renewal in a sandbox is carried to the user's own file (`keeping.py`). Only
the CLIs talk to a token service.
"""

"""Decides whether and when an agent call may start, for all the runs that share one `$SANDRUN_HOME`.

The circuit breaker holds calls back from a provider that keeps failing, and tickets enforce a workflow's `limits`.
Both keep their state in small files, so they need no server. `engine/call_admission.py` joins them to a running node.
"""

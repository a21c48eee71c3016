"""This package has what a resume needs only for a record of format 1, which release 0.3 and those before it wrote.

Two small parts lie in lower layers: `masking/format_1.py` has the masks in its digests, and `records/journal.py`
what every reader of its journal needs.
"""

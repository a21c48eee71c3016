"""Keeps secrets out of everything printed or stored.

A mask names its secret, so a later node or attempt gets the real value back from a record that never held it.
"""

from sandrun.masking.credentials import is_rotatable
from sandrun.masking.masker import MaskedStream, Masker, MissingSecret, Safe, labels_in, masks_in, slow_hash

__all__ = ["MaskedStream", "Masker", "MissingSecret", "Safe", "is_rotatable", "labels_in", "masks_in", "slow_hash"]

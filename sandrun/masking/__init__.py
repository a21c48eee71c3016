"""Keeps secrets out of everything printed or stored.

A mask names its secret, so a later node or attempt gets the real value back from a record that never held it.
"""

from sandrun.masking.credentials import is_rotatable
from sandrun.masking.masker import (
    MASK_OPENING,
    MaskedStream,
    Masker,
    MissingSecret,
    Safe,
    labels_in,
    masks_in,
    slow_hash,
    with_short_masks,
)

__all__ = [
    "MASK_OPENING",
    "MaskedStream",
    "Masker",
    "MissingSecret",
    "Safe",
    "is_rotatable",
    "labels_in",
    "masks_in",
    "slow_hash",
    "with_short_masks",
]

"""Starts the guardian before the engine is imported, so that the two get ready side by side."""

from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sandrun.process.spawn import Spawner


def start_guardian(held: ExitStack) -> "Spawner":
    from sandrun.process.spawn import Spawner

    return held.enter_context(closing(Spawner()))

"""Waiting for clean-up that a cancellation must not cut short."""

import asyncio
from typing import TypeVar

T = TypeVar("T")


async def outlast_cancellation(work: "asyncio.Future[T]") -> T:
    """Wait until `work` is done. A cancellation that comes meanwhile is raised only then."""
    cancellation = None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation from None if work.cancelled() else work.exception()
    return work.result()

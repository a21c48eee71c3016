"""How a keeper's socket gets from the runner to the guardian."""

import asyncio
import os
import socket
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from sandrun.process.clocks import Clocks
from sandrun.process.spawn import Command, ProcessError, Spawner, Watcher
from tests.support.project import PATIENCE

TRUE = Command(["true"], Path("/"), {"PATH": os.environ["PATH"]})


@pytest.fixture
def suspended():
    """A spawner, and its guardian, which reads no order until it is resumed."""
    others = psutil.Process().children()
    with closing(Spawner()) as spawner:
        (guardian,) = set(psutil.Process().children()) - set(others)
        guardian.suspend()
        yield spawner, guardian
        with suppress(psutil.NoSuchProcess):
            guardian.resume()


@pytest.fixture
def sent_ends(monkeypatch):
    """The second end of each socket pair that is made from now on."""
    ends, make_pair = [], socket.socketpair

    def noting():
        pair = make_pair()
        ends.append(pair[1])
        return pair

    monkeypatch.setattr(socket, "socketpair", noting)
    return ends


async def start_three(spawner, sent_ends):
    sent_ends.clear()  # The loop has a pair of its own.
    commands = [asyncio.create_task(spawner.run(TRUE, Watcher(), Clocks(PATIENCE))) for _ in range(3)]
    while len(sent_ends) < 3:
        await asyncio.sleep(0)
    return asyncio.gather(*commands, return_exceptions=True)


def test_it_stays_open_in_the_runner_until_the_guardian_has_it(suspended, sent_ends):
    spawner, guardian = suspended

    async def main():
        commands = await start_three(spawner, sent_ends)
        were_open = [end.fileno() >= 0 for end in sent_ends]
        guardian.resume()
        assert (await commands, were_open) == ([0] * 3, [True] * 3)
        assert [end.fileno() for end in sent_ends] == [-1] * 3

    asyncio.run(main())


def test_commands_whose_guardian_dies_meanwhile_are_lost_and_the_next_one_runs(suspended, sent_ends):
    spawner, guardian = suspended

    async def main():
        commands = await start_three(spawner, sent_ends)
        guardian.kill()
        assert [type(each) for each in await commands] == [ProcessError] * 3
        assert await spawner.run(TRUE, Watcher(), Clocks(PATIENCE)) == 0

    asyncio.run(main())

"""A short, seeded round of what `python -m tests.fuzz` does at length, and what that has found."""

import random

import pytest

from tests.fuzz.seeds import reshaped, seeds_for
from tests.fuzz.targets import TARGETS
from tests.support.agents import fake_claude, one_agent

_SLOW = ("archive", "bundle", "cases", "loader", "templates", "used")


@pytest.mark.parametrize(
    "target", [pytest.param(each, marks=[pytest.mark.slow] if each in _SLOW else []) for each in TARGETS]
)
def test_reshaped_and_cut_input_raises_only_sandruns_own_errors(target):
    chance, seeds = random.Random(7), seeds_for(target)
    assert seeds
    for _ in range(150):
        data = chance.choice(seeds)
        start = chance.randrange(len(data))
        TARGETS[target](reshaped(target, data, chance) or data[:start] + data[start + chance.randrange(20) :])


@pytest.mark.parametrize("target", ["settings", "used", "cases"])
def test_the_first_seed_is_sound_so_that_its_changes_get_past_the_first_check(target):
    assert TARGETS[target](seeds_for(target)[0])


@pytest.mark.parametrize("tokens", ["10**400", "-5"])
def test_an_impossible_token_count_is_not_counted(project, tokens):
    fake_claude(project, f"say('Hm.', {tokens}); say('Ah.', 7); fail('busy', tokens={tokens})")
    assert project.run(one_agent()).exits(1).json["usage"]["input_tokens"] == 7

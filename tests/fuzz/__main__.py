"""python -m tests.fuzz TARGET SECONDS: coverage-guided fuzzing, which needs atheris. A finding is saved in build/."""

import os
import random
import sys

import atheris

with atheris.instrument_imports(include=["sandrun"]):
    from tests.fuzz.seeds import reshaped, seeds_for
    from tests.fuzz.targets import TARGETS
from tests.support.project import ROOT

if len(sys.argv) != 3 or sys.argv[1] not in TARGETS:
    sys.exit(f"{__doc__}\nThe targets are {', '.join(TARGETS)}.")
os.environ["XDG_CONFIG_HOME"] = os.devnull  # The user's own settings stay out of it.
target, seconds = sys.argv[1:]
corpus = ROOT / "build" / "fuzz" / target
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(seeds_for(target)):
    (corpus / f"seed-{number}").write_bytes(seed)


def mutate(data, most, seed):
    chance = random.Random(seed)
    return ((chance.random() < 0.6 and reshaped(target, data, chance)) or atheris.Mutate(data, most))[:most]


options = [f"-max_total_time={seconds}", "-timeout=30", "-rss_limit_mb=2048", f"-artifact_prefix={corpus}-"]
atheris.Setup([sys.argv[0], str(corpus), *options, "-max_len=32768"], TARGETS[target], custom_mutator=mutate)
atheris.Fuzz()

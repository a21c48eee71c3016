"""Two runs land items that conflict and clash, while a user commits and the runs are killed.

Whatever the target has pointed at passes the check, and each item's work is on it once.
"""

import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support.cut_steps import kill_everything
from tests.support.repository import branches, files_on, only_node, shell_agent, status, text_on, worktree_folders

SEEDS = int(os.environ.get("SANDRUN_TEST_SEEDS", "2"))
ITEMS_OF_A_RUN, KILLS_OF_A_RUN = 3, 3

# A `line` item conflicts with the others of its kind, and a `number` item clashes with them only in the check.
# Its work is named for its worktree, so a second call there adds nothing, and one in a new worktree would show.
AGENT = """
    id=$(git rev-parse --git-dir)/id
    test -s $id || date +%N > $id
    work=$TASK@$(cat $id)
    case $TASK in
      line*)
        sed -i '/^[<=>]/d' tracked.txt
        grep -qx $work tracked.txt || echo $work >> tracked.txt;;
      number*)
        rm -f ?_$work
        touch $(($(ls | grep -c '^[0-9]_') + 1))_$work;;
    esac
"""
CHECK = """test -z "$(ls | grep '^[0-9]_' | cut -c1 | uniq -d; grep '^[<=>]' tracked.txt)" """


def see_through(repo, file, chance):
    """Starts the run again until it succeeds, after a few kills."""
    kills_left = KILLS_OF_A_RUN
    for _ in range(30):
        running = repo.start("sandrun", "run", file, "--resume", "--json")
        if kills_left:
            kills_left -= 1
            for _ in range(chance.randint(3, 15)):
                running.stderr.readline()
            with suppress(subprocess.TimeoutExpired):
                running.wait(chance.uniform(0, 0.3))
            if running.poll() is None and chance.random() < 0.5:
                kill_everything(repo, running)
                continue
            running.kill()
        ran = repo.finish(running)
        if ran.code == 0:
            return
        # The user, or the other run's kill, may hold the checkout for a while.
        assert ran.code < 0 or " cannot be merged into main now" in ran.exits(1).error["message"], ran.err
    raise AssertionError(ran.err)


def commit_as_the_user(repo, runs, chance):
    """Returns the files that they have committed. One that git refuses just then is left for the next commit."""
    files = []
    while len(files) < 8 and not all(each.done() for each in runs):
        time.sleep(chance.uniform(0, 1.5))
        files.append(f"mine-{len(files)}")
        repo.shell(f"touch {files[-1]}; git add mine-* && git commit -qm mine")
    return files


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_target_is_always_green_and_gets_each_item_once(repo, seed):
    chance, items = random.Random(seed), []
    shell_agent(repo, AGENT)
    for run in "ab":
        own = [f"{chance.choice(['line', 'number'])}-{run}{number}" for number in range(ITEMS_OF_A_RUN)]
        keys = {"check": CHECK, "repeat": {"max": 20}, "worktree": {"merge": True}}
        workflow = {"max_attempts": 100, **only_node(for_each=own, prompt="{{ item }}", **keys)}
        repo.write(f"{repo.side}/{run}.yaml", workflow)
        items += own
    with ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(see_through, repo, repo.side / f"{run}.yaml", random.Random(f"{seed}{run}")) for run in "ab"
        ]
        users_files = commit_as_the_user(repo, runs, chance)
        for run in runs:
            run.result()
    repo.shell("git add mine-*; git commit -qm mine")

    for commit in repo.git("log", "--walk-reflogs", "--format=%H", "main").split():
        repo.shell(f"set -e; cd $(mktemp -d -p $SIDE); git -C {repo.dir} archive {commit} | tar x; {CHECK}").exits(0)
    files = files_on(repo, "main")
    work = text_on(repo, "main", "tracked.txt").split()[1:] + [name[2:] for name in files if name[0].isdigit()]
    assert sorted(each.partition("@")[0] for each in work) == sorted(items)
    assert set(users_files) <= set(files) and status(repo) == ""
    repo.sandrun("clean").exits(0)  # A kill may have come between a landing and its tidying up.
    assert (worktree_folders(repo), branches(repo)) == ([], ["main"])

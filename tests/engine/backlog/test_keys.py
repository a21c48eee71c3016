"""A key names its item everywhere, and stays text."""

import random

import pytest

from sandrun.execution_id import ExecutionId, InWorktree, Item, Round, spell_key, without_labels, without_worktrees
from tests.support.backlog import LANDING
from tests.support.repository import branches

ODD_KEYS = ["@types/node", "acme/app#14", "../../up", "-f", "a[0]", "a: b", "$(mark run)", "é ü", "a\nb\x1b[31m", "all"]


def test_any_text_is_spelled_as_a_key_of_its_own_that_survives_parsing():
    chance = random.Random(24)
    texts = {"".join(chance.choices("a5BD[]%#@:= \n\udcff", k=chance.randint(1, 5))) for _ in range(5000)}
    assert len(set(map(spell_key, texts))) == len(texts)
    for key in map(spell_key, texts):
        whole = ExecutionId("fix", (Item.with_key(key, 3, "a: label"), InWorktree(), Round(2)))
        assert ExecutionId.parse(whole.key) == whole and key.isprintable()
        assert without_labels(whole.name) == whole.path == ExecutionId.parse(whole.key).path == f"fix[{key}]#2"
        assert without_worktrees(whole.key) == f"fix[={key}]#2"


@pytest.mark.slow
def test_odd_keys_address_their_items(backlog, repo):
    backlog.define({"run": ["sh", "-c", "echo item-$0; touch made", "{{ index }}"], "worktree": True})
    backlog.set_list([{"number": key} for key in [*ODD_KEYS, "語" * 300]])
    paths = [each["path"] for each in backlog.run().exits(0).json["items"]]
    assert paths[:4] == ["issue[@types/node]", "issue[acme/app#14]", "issue[../../up]", "issue[-f]"]
    for index, path in enumerate(paths):
        assert repo.sandrun("show", "last", path, "--json").exits(0).nodes[path]["output"] == f"item-{index}"
        assert repo.sandrun("logs", "last", path).exits(0).out.count("item-") == 1
    assert repo.marks == [] and len(branches(repo)) == len(paths) + 1
    assert "\x1b" not in backlog.items().exits(0).out + repo.sandrun("show", "last").exits(0).out
    backlog.items(*(f"--reopen={key}" for key in ODD_KEYS[:-1]), "--reopen=issue[all]").exits(0)
    assert list(backlog.states.values()) == ["open"] * len(ODD_KEYS) + ["done"]


@pytest.mark.slow
def test_the_key_and_not_the_index_names_an_item_and_its_branch(backlog, repo):
    backlog.define({**LANDING, "worktree": True})
    backlog.list(1, 14)
    ran = backlog.run().exits(0)
    assert "/issue.14-issue-14." in ran.json["items"][1]["branch"]
    assert "Fixed 1." in repo.sandrun("logs", "last", "issue[1]").exits(0).out
    assert "no node `issue[0]`" in repo.sandrun("show", "last", "issue[0]").exits(2).err


@pytest.mark.parametrize(
    ("second", "said"),
    [
        ({"id": 2}, "for the item at 1"),
        ({"number": None}, "the item at 1 no key"),
        ({"number": " "}, "it is empty"),
        ({"number": [2]}, "a text or a whole number"),
        ({"number": True}, "a text or a whole number"),
        ({"number": 1.10}, "give it in quotes"),
        ({"number": "x" * 301}, "longer than 300"),
        ({"number": "1"}, "the items at 0 and 1 the same key, `1`"),
        ({"number": "id-sk-0123456789abcdef"}, "holds a secret"),
        ({"number": "https://me:h7Gq2pLx9Zr4@example.org"}, "holds a secret"),
    ],
)
def test_a_missing_or_doubled_key_is_an_error_before_any_item_starts(backlog, repo, second, said):
    backlog.set_list([{"number": 1, "do": "true"}, second])
    ran = backlog.run(env={"MY_API_KEY": "sk-0123456789abcdef"}).exits(1)
    assert said in ran.error["message"] and (backlog.calls(), backlog.states) == ("", {})


@pytest.mark.parametrize(
    ("keys", "top", "said"),
    [
        ({"for_each": None}, {}, "this node has none"),
        ({"once_per": "index"}, {}, "make it from `item`"),
        ({"once_per": "item ~ run.id"}, {}, "make it from `item`"),
        ({"once_per": "number"}, {}, "make it from `item`"),
        ({"once_per": "item."}, {}, "such as `item.number`"),
        ({"always_run": True}, {}, "the node that makes the list"),
        ({}, {"worktree": {"merge": True}}, "beside the `for_each`"),
    ],
)
def test_a_once_per_that_could_not_hold_is_refused(repo, keys, top, said):
    node = {"for_each": [1], "once_per": "item", "run": "true", **keys}
    assert said in repo.run({**top, "nodes": {"issue": node}}).exits(2).err

"""What is taken from a sandbox's copy of a login, and when a login is due."""

import base64
import copy
import json
import time

import pytest

from sandrun.logins.tokens import due_tokens, take_renewals
from sandrun.providers.registry import CLIS


def grant(serial, **others):
    return {"type": "oauth", "access": f"a{serial}", "refresh": f"r{serial}", "expires": serial, **others}


def merged(own, before, after):
    own = copy.deepcopy(own)
    take_renewals(own, before, after)
    return own


@pytest.mark.parametrize(
    "shape",
    [
        lambda n: {"openai": grant(n)},
        lambda n: {"claudeAiOauth": {"accessToken": f"a{n}", "refreshToken": f"r{n}", "expiresAt": n}},
        lambda n: {"mcpOAuth": {"server|1": {"accessToken": f"a{n}", "refreshToken": f"r{n}", "serverUrl": "u"}}},
        lambda n: {
            "tokens": {"id_token": f"i{n}", "refresh_token": f"r{n}"},
            "last_refresh": f"2027-01-0{n}T10:00:00Z",
        },
        lambda n: {"access_token": f"ya29.a{n}", "refresh_token": "1//same", "expiry_date": n},
    ],
)
def test_a_renewal_is_taken_in_the_shape_of_each_cli(shape):
    assert merged(shape(1), shape(1), shape(2)) == shape(2)


@pytest.mark.parametrize(
    "after",
    [
        {},
        {"one": None},
        {"one": grant(2, access="", refresh="")},
        {"one": {"access": "a2"}},
        {"one": grant(2, access="!touch x")},
        {"one": grant(2, access="tid=1;proxy-ep=example.invalid")},
        {"one": grant(2, refresh=["r2"])},
        {"one": grant(1, type="api_key", key="!touch x", expires=7), "two": grant(2)},
    ],
)
def test_nothing_else_is_taken(after):
    before = {"one": grant(1)}
    assert merged(before, before, after) == before


@pytest.mark.parametrize("own", [{}, {"one": grant(9)}, {"one": {"type": "api_key", "key": "k"}}])
def test_a_logout_or_a_new_login_of_the_users_stands(own):
    assert merged(own, {"one": grant(1)}, {"one": grant(2)}) == own


def test_a_renewal_mends_a_login_that_the_users_cli_emptied_and_keeps_its_other_changes():
    own = {"one": grant(0, access="", refresh=""), "two": grant(6)}
    before, after = {"one": grant(1), "two": grant(5)}, {"one": grant(2), "two": grant(5)}
    assert merged(own, before, after) == {"one": grant(2), "two": grant(6)}


@pytest.mark.parametrize(("seconds_left", "is_due"), [(-60, True), (200, True), (3600, False)])
def test_a_login_is_due_in_its_last_minutes(seconds_left, is_due):
    expiry = int(time.time()) + seconds_left
    claims = base64.urlsafe_b64encode(json.dumps({"exp": expiry}).encode()).decode().rstrip("=")
    login = {"pi": grant(1, expires=expiry * 1000), "tokens": {"access_token": f"h.{claims}.s", "refresh_token": "r2"}}
    assert due_tokens(login, ["pi", "tokens"]).keys() == ({"r1", "r2"} if is_due else set())


@pytest.mark.parametrize(("model", "due"), [("anthropic/opus", {"r1"}), ("groq/llama", set()), (None, {"r1", "r2"})])
def test_only_the_login_that_a_model_may_use_makes_a_call_wait(model, due):
    login = {"anthropic": grant(1), "openai-codex": grant(2), "github-copilot": grant(3)}
    assert due_tokens(login, CLIS["pi"].cli_home({}).subscriptions_for(model)).keys() == due


def codex_login(serial, user="me", workspace="mine"):
    claims = {"sub": user, "https://api.openai.com/auth": {"chatgpt_account_id": workspace}, "exp": serial}
    token = f"h.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.s"
    return {"tokens": {"id_token": token, "access_token": token, "refresh_token": f"r{serial}"}}


def test_tokens_that_name_another_account_are_not_taken():
    own = codex_login(1)
    nameless = {"tokens": dict.fromkeys(own["tokens"], "opaque")}
    for after in (codex_login(2), nameless):
        assert merged(own, own, after) == after
    for after in (codex_login(2, user="other"), codex_login(2, workspace="other")):
        assert merged(own, own, after) == own

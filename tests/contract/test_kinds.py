"""Each real CLI's failures get their kind."""

import pytest

from tests.support.agents import one_agent
from tests.support.mock_model import PORT

KINDS = {
    "bad_key": ("auth", False),
    "spent_credit": ("quota", False),
    "gateway_budget": ("quota", False),
    "unknown_model": ("request", False),
    "429": ("rate_limit", True),
    "500": ("server", True),
    "refused": ("network", True),
}


@pytest.mark.parametrize("fault", KINDS)
def test_a_fault_gets_its_kind(cli, fault):
    # What cannot succeed is stopped long before the clock, so those have the default.
    clock = {"stall_timeout": "1s"} if KINDS[fault][1] else {}
    error = cli.run([] if fault == "refused" else [{"fault": fault}], one_agent(**clock)).exits(1).error
    assert (error["type"], error["kind"], error["retryable"]) == ("AgentError", *KINDS[fault]), error["message"]
    assert error["hint"] and error["retry_at"] is None and "stall_timeout of 1m" not in error["message"]
    assert (f"no connection to 127.0.0.1:{PORT};" in error["hint"]) == (fault == "refused")


def test_an_answer_or_a_tools_output_that_talks_of_failures_is_none(cli):
    talk = "API Error: 401 Unauthorized. 429 rate limit reached, quota exceeded; try again at 8:35 AM."
    ran = cli.run(
        [cli.shell_turn(f"echo '{talk}'; echo '{talk}' >&2; false"), {"text": talk}], one_agent(on_denied="warn")
    )
    assert ran.exits(0).output == talk


def test_a_prompt_that_is_too_long_for_a_local_server_is_a_request(cli):
    message = "request (4825 tokens) exceeds the available context size (256 tokens), try increasing it"
    turn = {"status": 400, "body": {"error": {"code": 400, "message": message, "type": "exceed_context_size_error"}}}
    error = cli.run([turn], one_agent()).exits(1).error
    assert (error["kind"], error["retryable"]) == ("request", False), error["message"]

"""The errors of Anthropic's Messages API."""


def error(status, sort, message, **headers):
    return {
        "status": status,
        "headers": headers,
        "body": {"type": "error", "error": {"type": sort, "message": message}},
    }


FAULTS = {
    "bad_key": error(401, "authentication_error", "invalid x-api-key"),
    "spent_credit": error(400, "invalid_request_error", "Your credit balance is too low to access the Anthropic API."),
    "unknown_model": error(404, "not_found_error", "model: no-such-model"),
    "gateway_budget": error(422, "budget_exceeded", "Budget has been exceeded! Current cost: 11, Max budget: 10"),
    "429": error(429, "rate_limit_error", "This request would exceed the rate limit for your organization."),
    "500": error(500, "api_error", "Internal server error"),
}


def usage_limit(resets_at):
    """As a subscription's login gets it."""
    limit = {"status": "rejected", "reset": resets_at, "representative-claim": "five_hour"}
    headers = {f"anthropic-ratelimit-unified-{name}": value for name, value in limit.items()}
    return error(429, "rate_limit_error", "This request would exceed your account's rate limit.", **headers)

"""The errors of OpenAI's Responses and Chat Completions APIs."""


def error(status, sort, code, message, **more):
    return {
        "status": status,
        "body": {"error": {"message": message, "type": sort, "param": None, "code": code, **more}},
    }


FAULTS = {
    "bad_key": error(401, "invalid_request_error", "invalid_api_key", "Incorrect API key provided: dummy***6789."),
    "spent_credit": error(
        429,
        "insufficient_quota",
        "insufficient_quota",
        "You exceeded your current quota, please check your plan and billing details.",
    ),
    "unknown_model": error(
        404,
        "invalid_request_error",
        "model_not_found",
        "The model `no-such-model` does not exist or you do not have access to it.",
    ),
    "gateway_budget": error(
        422, "budget_exceeded", "422", "Budget has been exceeded! Current cost: 11, Max budget: 10"
    ),
    "429": error(429, "requests", "rate_limit_exceeded", "Rate limit reached on requests per min (RPM)."),
    "500": error(500, "server_error", None, "The server had an error while processing your request."),
}


def usage_limit(resets_at):
    """As a subscription's login gets it."""
    window = {"used-percent": 100, "window-minutes": 300, "reset-at": resets_at}
    return {
        **error(429, "usage_limit_reached", None, "The usage limit has been reached", resets_at=resets_at),
        "headers": {f"x-codex-primary-{name}": value for name, value in window.items()},
    }

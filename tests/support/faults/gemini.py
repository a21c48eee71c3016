"""The errors of the Gemini API."""

import time

_RPC = "type.googleapis.com/google.rpc"


def error(code, status, message, *details):
    return {"status": code, "body": {"error": {"code": code, "message": message, "status": status, "details": details}}}


FAULTS = {
    "bad_key": error(
        400,
        "INVALID_ARGUMENT",
        "API key not valid. Please pass a valid API key.",
        {"@type": f"{_RPC}.ErrorInfo", "reason": "API_KEY_INVALID", "domain": "googleapis.com"},
    ),
    "spent_credit": error(429, "RESOURCE_EXHAUSTED", "Your prepayment credits are depleted."),
    "unknown_model": error(404, "NOT_FOUND", "models/no-such-model is not found for API version v1beta."),
    "gateway_budget": error(422, "budget_exceeded", "Budget has been exceeded! Current cost: 11, Max budget: 10"),
    "429": error(429, "RESOURCE_EXHAUSTED", "Resource has been exhausted (e.g. check quota)."),
    "500": error(500, "INTERNAL", "An internal error has occurred."),
}


def usage_limit(resets_at):
    delay = {"@type": f"{_RPC}.RetryInfo", "retryDelay": f"{max(1, resets_at - time.time()):.3f}s"}
    return error(429, "RESOURCE_EXHAUSTED", "You have exhausted your capacity on this model.", delay)

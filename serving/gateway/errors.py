"""The answers to requests that we turn away, in the shape that the client's library expects."""

import math

from aiohttp import web

from ckptscope.serving.exchange import Rejected

_STATUSES = {
    "bad_request": 400,
    "bad_settings": 400,
    "invalid_api_key": 401,
    "admin_key_needed": 403,
    "foreign_host": 403,
    "foreign_origin": 403,
    "not_found": 404,
    "model_not_found": 404,
    "too_large": 413,
    "unknown_encoding": 415,
    "busy": 429,
    "not_implemented": 501,
    "bad_gateway": 502,
    "gateway_timeout": 504,
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


def status_of(rejected: Rejected) -> int:
    return _STATUSES.get(rejected.code, 503)


def response_for(request: web.Request, rejected: Rejected) -> web.Response:
    status = status_of(rejected)
    kind = "invalid_request_error" if status < 500 else "server_error"
    error = {"message": rejected.message, "type": kind, "param": None, "code": rejected.code}
    body: dict[str, object] = {"error": error}
    if "Anthropic-Version" in request.headers or request.path.startswith("/v1/messages"):
        error["type"] = _ANTHROPIC_TYPES.get(status, kind if status < 500 else "api_error")
        body["type"] = "error"
    response = web.json_response(body, status=status)
    if rejected.retry_after:
        response.headers["Retry-After"] = str(math.ceil(rejected.retry_after))
    if status == 401:
        # A browser that opens an engine's page can only be given the key as a password.
        is_visit = "text/html" in request.headers.get("Accept", "")
        challenge = 'Basic realm="The API key is the password"' if is_visit else "Bearer"
        response.headers["WWW-Authenticate"] = challenge
    return response

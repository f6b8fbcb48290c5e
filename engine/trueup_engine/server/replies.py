"""JSON replies, and errors in OpenAI's form."""

from collections.abc import Mapping
from typing import Any

import orjson
from starlette.responses import Response


def json_reply(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Floats are written with the shortest digits that read back exactly."""
    return Response(orjson.dumps(content), status, headers, "application/json")


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = kinds.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def reply(self) -> Response:
        headers = {
            401: {"WWW-Authenticate": "Bearer"},
            408: {"Connection": "close"},
            429: {"Retry-After": "1"},
            500: {"X-Should-Retry": "false"},  # OpenAI's clients would repeat the work that failed
        }
        return json_reply(self.body(), self.status, headers.get(self.status))


def not_finite() -> ApiError:
    return ApiError(500, "the model's logits are not finite for this request", "logits_not_finite")

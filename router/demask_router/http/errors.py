"""Errors in OpenAI's shape."""

from typing import Any

import grpc

from demask import DemaskError

STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.message, self.param, self.status, self.code = message, param, status, code

    @classmethod
    def translate(cls, error: DemaskError, fields: set[str]) -> "ApiError":
        """Our messages open with the field that they are about."""
        message = error.message
        if "max_completion_tokens" in fields:
            message = message.replace("max_tokens", "max_completion_tokens")
        subject = message.replace("[", " ").partition(" ")[0]
        return cls(message, subject if subject in fields else None, STATUSES.get(error.code, 500))

    @property
    def outcome(self) -> str:
        """As the metrics name it."""
        return next(
            (code.name.lower() for code, status in STATUSES.items() if status == self.status), "invalid_argument"
        )

    def body(self) -> dict[str, Any]:
        kind = (
            "server_error"
            if self.status >= 500
            else "rate_limit_error"
            if self.status == 429
            else "invalid_request_error"
        )
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

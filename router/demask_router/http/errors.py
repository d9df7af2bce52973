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
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status
        self.code = code

    @classmethod
    def translate(cls, error: DemaskError, fields: set[str]) -> "ApiError":
        """Our messages open with the field that they are about."""
        message = error.message
        if "max_completion_tokens" in fields:
            message = message.replace("max_tokens", "max_completion_tokens")
        subject = message.replace("[", " ").partition(" ")[0]
        param = subject if subject in fields else None
        return cls(message, param, status=STATUSES.get(error.code, 500))

    @property
    def outcome(self) -> str:
        """The name under which the metrics count this error."""
        for code, status in STATUSES.items():
            if status == self.status:
                return code.name.lower()
        return "invalid_argument"

    def body(self) -> dict[str, Any]:
        if self.status >= 500:
            kind = "server_error"
        elif self.status == 429:
            kind = "rate_limit_error"
        else:
            kind = "invalid_request_error"
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }

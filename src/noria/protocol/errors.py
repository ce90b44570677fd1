"""Failures, in the shape that OpenAI's clients read."""

from typing import Any

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "invalid_request_error")
        kind = "server_error" if self.status >= 500 else kind
        details = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": details}

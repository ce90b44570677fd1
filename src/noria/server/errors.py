"""Failures, in the shape that OpenAI's clients read."""

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from noria.base.errors import NoriaError

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of_failure(cls, error: BaseException) -> "ApiError":
        """The request was sound, and answering it failed."""
        if isinstance(error, NoriaError):
            return cls(500, str(error))
        logging.getLogger(__name__).error("A request failed.", exc_info=error)
        return cls(500, "The server failed while answering. Its log has the cause.")

    @classmethod
    def of_routing(cls, error: HTTPException) -> "ApiError":
        routes = "POST /v1/chat/completions and /v1/completions; GET /v1/models, /health, /metrics"
        return cls(error.status_code, f"{error.detail}. The routes are {routes}.")

    def body(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "invalid_request_error")
        kind = "server_error" if self.status >= 500 else kind
        details = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": details}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))

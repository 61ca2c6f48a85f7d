"""The error that a client receives: an HTTP status and a message."""

from http import HTTPStatus
from typing import Any

_MAX_MESSAGE = 600  # a message may quote a long value from the request
#: OpenAI's own codes for these statuses.
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class HttpError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        if len(message) > _MAX_MESSAGE:  # keep both ends, since either may name the cause
            message = f"{message[: _MAX_MESSAGE // 2]} ... {message[-_MAX_MESSAGE // 3 :]}"
        super().__init__(status, message, code)
        self.status, self._message, self._code = status, message, code

    def __str__(self) -> str:
        return self._message

    def body(self, path: str) -> dict[str, Any]:
        """OpenAI's shape. `code` is a string on its routes, and the status on SGLang's."""
        kind = HTTPStatus(self.status).phrase.lower().replace(" ", "_")
        name = self._code or _CODES.get(self.status, kind)
        code = name if path.startswith("/v1/") else self.status
        return {"error": {"message": self._message, "type": kind, "param": None, "code": code}}

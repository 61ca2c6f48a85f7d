"""A request's failure, as the client is told of it."""

from http import HTTPStatus
from typing import Any

_MAX_MESSAGE = 600  # it may quote the request


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message[:_MAX_MESSAGE])
        self.status = status

    def body(self) -> dict[str, Any]:
        """OpenAI's shape, which SGLang's clients read too."""
        kind = HTTPStatus(self.status).phrase.lower().replace(" ", "_")
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.status}}

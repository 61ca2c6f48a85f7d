"""Sends a server its traffic. It talks only to the address that it is given, with no proxy."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from typing import Any, NamedTuple

from sgl_prebuilt.errors import RecordingError
from sgl_prebuilt.freezing.traffic import CHAT, COMPLETIONS, EMBEDDINGS, Request, Traffic, Wave

#: In seconds. A request may wait for nvcc, and a question about the server's state for a token.
_REQUEST_TIMEOUT, _QUESTION_TIMEOUT = 3600, 30
#: For a server that does not say.
_CONTEXT_LENGTH = 4096
_MAX_AT_ONCE = 256


class Answer(NamedTuple):
    #: 0 if none came.
    status: int
    text: str

    @property
    def is_ok(self) -> bool:
        return 200 <= self.status < 300

    def __str__(self) -> str:
        return f"{self.status or 'no answer'}: {' '.join(self.text[:2000].split()):.300}"


class ServerFailed(RecordingError):
    """It stopped answering, or refused a request that it has to take."""


@dataclass
class Sent:
    count: int = 0
    #: The features that the server does not take.
    refused: list[str] = field(default_factory=list)
    #: Requests that got an error of the server's own.
    failed: list[str] = field(default_factory=list)


class Client:
    def __init__(
        self,
        address: tuple[str, int],
        api_key: str,
        waiting: Callable[[Sent], None] = lambda _: None,
    ) -> None:
        """`waiting` is called at least once a second while requests are under way."""
        self._waiting = waiting
        self._address = (
            {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address[0], address[0]),
            address[1],
        )
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        #: As /v1/models lists them. Empty for a server of another kind.
        self.models: list[dict[str, Any]] = []
        self.sent = Sent()

    def is_ready(self) -> bool:
        """SGLang answers before it has warmed up, but is not healthy until then."""
        if self._ask("/health").status in (0, 503):
            return False
        if (answer := self._ask("/v1/models")).status in (401, 403):
            raise ServerFailed(
                "the server wants an API key. Freeze it with none, or with --api-key"
            )
        with suppress(ValueError, LookupError, TypeError):
            self.models = [model for model in json.loads(answer.text)["data"] if model["id"]]
        return answer.status not in (0, 503)

    def send_own(self, requests: Sequence[Request]) -> None:
        """Each alone, and then in batches."""
        crowds = (
            [requests[at : at + 32] for at in range(0, len(requests), 32)] if requests[1:] else []
        )
        for wave in (*([request] for request in requests), *crowds):
            for request, answer in zip(wave, self._send(wave), strict=True):
                if not answer.is_ok:
                    raise ServerFailed(f"{request.label} got {answer}")

    def send_generated(self, seed: int) -> None:
        length = self.models[0].get("max_model_len")
        traffic = Traffic(seed, length if type(length) is int else _CONTEXT_LENGTH)
        self._find_route(traffic)
        for name, request in traffic.each_feature():
            (traffic.features if self._send([request])[0].is_ok else self.sent.refused).append(name)
        for wave in traffic.waves():
            self._send(wave)  # some features do not go together, which is no fault
        for model in self.models[1:]:  # LoRA adapters
            for size in (1, 3, 16):
                wave = [traffic.request([], 9 * size) for _ in range(size)]
                self._send(
                    [each._replace(body=each.body | {"model": model["id"]}) for each in wave]
                )
        if traffic.path == COMPLETIONS:  # a chat request differs only until it has been tokenised
            traffic.path = CHAT
            self._send([traffic.request([], 20)])

    def _find_route(self, traffic: Traffic) -> None:
        answers = []
        for traffic.path in (COMPLETIONS, CHAT, EMBEDDINGS):
            for traffic.takes_tokens in (True, False):
                answers += self._send([traffic.request([], 5)])
                if answers[-1].is_ok:
                    self.sent.failed.clear()
                    return
        raise ServerFailed(
            f"{COMPLETIONS} gave {answers[1]}, and neither {CHAT} nor {EMBEDDINGS} answers. "
            "Give it your own requests, with --requests FILE --only-my-requests"
        )

    def _send(self, wave: Wave) -> list[Answer]:
        """Raises ServerFailed if it no longer answers."""
        pool = ThreadPoolExecutor(min(len(wave), _MAX_AT_ONCE))
        try:
            pending = futures = [pool.submit(self._post, request) for request in wave]
            while pending:
                self._waiting(self.sent)
                pending = list(wait(pending, timeout=1).not_done)
            answers = [future.result() for future in futures]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # after Ctrl-C, they end with the server
        self.sent.count += len(wave)
        for request, answer in zip(wave, answers, strict=True):
            if answer.status >= 500 or not answer.status:
                if self._ask("/health").status in (0, 500, 503):
                    raise ServerFailed(f"the server failed at {request.label} ({answer})")
                self.sent.failed.append(f"{request.label} got {answer}")
                break
        return answers

    def _post(self, request: Request) -> Answer:
        is_openais = self.models and request.path.startswith("/v1/")
        body = ({"model": self.models[0]["id"]} if is_openais else {}) | request.body
        return self._ask(request.path, json.dumps(body).encode())

    def _ask(self, path: str, body: bytes | None = None) -> Answer:
        timeout = _QUESTION_TIMEOUT if body is None else _REQUEST_TIMEOUT
        try:
            with closing(HTTPConnection(*self._address, timeout=timeout)) as connection:
                connection.request("GET" if body is None else "POST", path, body, self._headers)
                response = connection.getresponse()
                return Answer(response.status, response.read().decode(errors="replace"))
        except (OSError, HTTPException) as error:
            return Answer(0, str(error))

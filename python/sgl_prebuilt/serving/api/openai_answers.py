"""The answers of OpenAI's /v1/completions and /v1/chat/completions."""

import time
import uuid
from abc import abstractmethod
from typing import Any

from sgl_prebuilt.serving.api.protocol import Writer
from sgl_prebuilt.serving.generation import Output


class _Choices(Writer):
    _ID_PREFIX: str
    _OBJECT: str
    _CHUNK_OBJECT: str

    def __init__(self, model: str, include_usage: bool) -> None:
        self._include_usage = include_usage
        self._head = {
            "id": f"{self._ID_PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._sent: dict[int, int] = {}

    @abstractmethod
    def _content(self, text: str) -> dict[str, Any]: ...

    @abstractmethod
    def _increment(self, text: str, first: bool) -> dict[str, Any]: ...

    def answer(self, outputs: list[Output], batched: bool) -> Any:
        choices = [_choice(output, self._content(output.text)) for output in outputs]
        return {**self._head, "object": self._OBJECT, "choices": choices, **_totals(outputs)}

    def events(self, output: Output, batched: bool) -> list[Any]:
        first, text = output.index not in self._sent, output.text[self._sent.get(output.index, 0) :]
        if not (first or text or output.finish_reason):
            return []
        self._sent[output.index] = len(output.text)
        choice = _choice(output, self._increment(text, first))
        rank = {"meta_info": {"dp_rank": output.rank}} if output.finish_reason else {}
        return [{**self._head, "object": self._CHUNK_OBJECT, "choices": [choice], **rank}]

    def last_events(self, outputs: list[Output]) -> list[Any]:
        usage = {**self._head, "object": self._CHUNK_OBJECT, "choices": [], **_totals(outputs)}
        return [usage] if self._include_usage else []


class CompletionWriter(_Choices):
    _ID_PREFIX, _OBJECT, _CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def _content(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _increment(self, text: str, first: bool) -> dict[str, Any]:
        return {"text": text}


class ChatWriter(_Choices):
    _ID_PREFIX, _OBJECT, _CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}

    def _increment(self, text: str, first: bool) -> dict[str, Any]:
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}


def _choice(output: Output, content: dict[str, Any]) -> dict[str, Any]:
    reason = output.finish_reason and output.finish_reason["type"]
    return {"index": output.index, **content, "logprobs": None, "finish_reason": reason}


def _totals(outputs: list[Output]) -> dict[str, Any]:
    prompt = sum(output.prompt_tokens for output in outputs)
    completion = sum(len(output.ids) for output in outputs)
    cached = sum(output.cached_tokens for output in outputs)
    ranks = {output.rank for output in outputs}
    return {
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        },
        "meta_info": {"dp_rank": min(ranks) if len(ranks) == 1 else None, "cached_tokens": cached},
    }

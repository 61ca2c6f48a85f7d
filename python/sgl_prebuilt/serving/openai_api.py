"""OpenAI's /v1/completions and /v1/chat/completions."""

import time
import uuid
from abc import abstractmethod
from typing import Any

from sgl_prebuilt.inference.intake import Intake
from sgl_prebuilt.serving.fields import Fields
from sgl_prebuilt.serving.generation import Output
from sgl_prebuilt.serving.protocol import Exchange

#: By OpenAI's names. Those that the engine lacks go to it too, and it refuses them.
_SAMPLING_KEYS = {
    "seed": "sampling_seed",
    "min_tokens": "min_new_tokens",
    **{key: key for key in ("temperature", "top_p", "top_k", "min_p", "n", "logit_bias")},
    **{key: key for key in ("stop", "stop_token_ids", "stop_regex", "ignore_eos", "no_stop_trim")},
    **{key: key for key in ("frequency_penalty", "presence_penalty", "repetition_penalty")},
    **{
        key: key for key in ("skip_special_tokens", "regex", "ebnf", "json_schema", "custom_params")
    },
}


class _OpenAiExchange(Exchange):
    _ID_PREFIX: str
    _OBJECT: str
    _CHUNK_OBJECT: str

    def _read_common(self, fields: Fields, model: str, max_tokens: int | None) -> None:
        limits = [fields.take(key) for key in ("max_completion_tokens", "max_tokens")]
        self.sampling_params = {
            "max_new_tokens": next((limit for limit in limits if limit is not None), max_tokens),
            **{ours: fields.take(theirs) for theirs, ours in _SAMPLING_KEYS.items()},
        }
        if self.sampling_params["stop"] == "":
            self.sampling_params["stop"] = None
        options = Fields(fields.take("stream_options") or {}, "stream_options")
        self._include_usage = options.take_flag("include_usage")
        options.finish()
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


class Completion(_OpenAiExchange):
    _ID_PREFIX, _OBJECT, _CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, fields: Fields, intake: Intake, model: str) -> None:
        self._read_common(fields, model, max_tokens=16)
        prompt = fields.take("prompt")
        if not isinstance(prompt, str | list):
            raise TypeError("prompt must be a string, token ids, or a list of either")
        if isinstance(prompt, str) or (prompt and isinstance(prompt[0], str)):
            self.prompt = prompt
        else:
            self.input_ids = prompt
        logprobs = fields.take("logprobs")
        if logprobs is not None and logprobs is not False:  # here 0 asks for the chosen token's
            raise ValueError("logprobs is not supported")

    def _content(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _increment(self, text: str, first: bool) -> dict[str, Any]:
        return {"text": text}


class Chat(_OpenAiExchange):
    _ID_PREFIX, _OBJECT, _CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, fields: Fields, intake: Intake, model: str) -> None:
        self._read_common(fields, model, max_tokens=None)
        given = fields.take_typed("messages", list, "a list") or []
        variables = fields.take_typed("chat_template_kwargs", dict, "an object") or {}
        self.image_data = []
        messages = [self._message(Fields(message, "messages"), intake) for message in given]
        text = intake.render_chat(messages, **{"add_generation_prompt": True, **variables})
        if self.image_data:
            self.prompt = text
        else:
            self.input_ids = intake.encode(text, add_special_tokens=False)

    def _message(self, fields: Fields, intake: Intake) -> dict[str, Any]:
        role, content = fields.take_typed("role", str, "a string"), fields.take("content")
        name = fields.take_typed("name", str, "a string")
        # Clients send an assistant's message back whole, with every field that it lacked as null.
        for key in ("tool_calls", "tool_call_id", "refusal", "annotations", "reasoning_content"):
            if fields.take(key):
                raise ValueError(f"messages.{key} is not supported")
        fields.finish()
        if isinstance(content, list):
            parts = [self._part(Fields(part, "messages.content"), intake) for part in content]
            content = parts if intake.takes_images else "\n".join(part["text"] for part in parts)
        elif not isinstance(content, str):
            raise TypeError("a message's content must be a string, or a list of parts")
        elif intake.takes_images:
            content = [{"type": "text", "text": content}]  # its template may know no other form
        role = "system" if role == "developer" else role
        return {"role": role, "content": content, **({"name": name} if name else {})}

    def _part(self, fields: Fields, intake: Intake) -> dict[str, Any]:
        kind = fields.take("type")
        if kind == "text":
            part = {"type": "text", "text": fields.take_typed("text", str, "a string") or ""}
        elif kind != "image_url":
            raise ValueError(f"a part's type must be text or image_url, got {kind!r}")
        elif not intake.takes_images:
            raise ValueError("this model takes no images")
        else:
            self.image_data.append(fields.take("image_url"))
            part = {"type": "image"}
        fields.finish()
        return part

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

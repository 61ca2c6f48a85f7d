"""The requests of OpenAI's /v1/completions and /v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from sgl_prebuilt.inference.requests.intake import Intake
from sgl_prebuilt.serving.api.fields import Leftovers
from sgl_prebuilt.serving.api.openai_answers import ChatWriter, CompletionWriter
from sgl_prebuilt.serving.api.protocol import Body, Inputs, Object, Real, Whole, Writer

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
_ENGINE_NAMES = {"seed": "sampling_seed", "min_tokens": "min_new_tokens"}


class StreamOptions(Object):
    place = "stream_options."
    include_usage: bool | None = None


class _Sampling(Object):
    """These all go to the engine, which refuses those that it lacks."""

    temperature: Real | None = None
    top_p: Real | None = None
    top_k: Whole | None = None
    seed: Whole | None = None
    sampling_seed: Whole | None = None
    stop: Any = None
    stop_token_ids: Any = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    n: Whole | None = None
    min_p: Real | None = None
    min_tokens: Whole | None = None
    min_new_tokens: Whole | None = None
    frequency_penalty: Real | None = None
    presence_penalty: Real | None = None
    repetition_penalty: Real | None = None
    logit_bias: Any = None
    stop_regex: Any = None
    regex: Any = None
    ebnf: Any = None
    json_schema: Any = None
    structural_tag: Any = None
    custom_params: Any = None


_SAMPLING_KEYS = tuple(_Sampling.model_fields)


class _OpenAiBody(Body, _Sampling):
    max_tokens: Whole | None = None
    max_completion_tokens: Whole | None = None
    stream_options: StreamOptions | None = None

    @property
    def _include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def _sampling_params(self, default_limit: int | None) -> dict[str, Any]:
        limits = self.max_completion_tokens, self.max_tokens
        params = {"max_new_tokens": next((n for n in limits if n is not None), default_limit)}
        for key in _SAMPLING_KEYS:
            value = getattr(self, key)
            given = value is not None and value != ""
            if given and params.setdefault(name := _ENGINE_NAMES.get(key, key), value) is not value:
                raise ValueError(f"{name} is given twice, under two names")
        return params


class Completion(_OpenAiBody):
    prompt: Any = None
    logprobs: Any = None

    def inputs(self, intake: Intake, leftovers: Leftovers) -> Inputs:
        if (
            self.logprobs is not None and self.logprobs is not False
        ):  # 0 asks for the chosen token's
            raise ValueError("logprobs is not supported")
        prompt, params = self.prompt, self._sampling_params(16)
        if not isinstance(prompt, str | list):
            raise TypeError("prompt must be a string, token ids, or a list of either")
        if isinstance(prompt, str) or (prompt and isinstance(prompt[0], str)):
            return Inputs(prompt=prompt, sampling_params=params)
        return Inputs(input_ids=prompt, sampling_params=params)

    def writer(self, model: str) -> Writer:
        return CompletionWriter(model, self._include_usage)


class ImageUrl(Object):
    place = "messages.content.image_url."
    url: str


def _as_image_url(given: Any) -> Any:
    return {"url": given} if isinstance(given, str) else given


class Part(Object):
    place = "messages.content."
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: Annotated[ImageUrl | None, BeforeValidator(_as_image_url)] = None


def _as_parts(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list | None):
        raise ValueError("a message's content must be a string, or a list of parts")
    return content


class Message(Object):
    place = "messages."
    role: str
    name: str | None = None
    content: Annotated[list[Part] | None, BeforeValidator(_as_parts)] = Field(None, fail_fast=True)

    def for_template(self, images: list[str], takes_images: bool) -> dict[str, Any]:
        """Appends its images to `images`."""
        role, parts = _ROLES.get(self.role.lower(), self.role), []
        # An assistant's turn that had no text is sent back with null.
        if self.content is None and role == "user":
            raise ValueError("a user's message must have content")
        for part in self.content or ():
            if part.type == "text" and part.image_url is None:
                parts.append({"type": "text", "text": part.text or ""})
            elif part.type == "text" or part.text or part.image_url is None:
                raise ValueError(f"a part of type {part.type} must have {part.type}, and only that")
            elif not takes_images:
                raise ValueError("this model takes no images")
            else:
                images.append(part.image_url.url)
                parts.append({"type": "image"})
        # The template of a model that takes images may know no other form than parts.
        parts = parts or [{"type": "text", "text": ""}]
        content = parts if takes_images else "\n".join(part["text"] for part in parts)
        return {"role": role, "content": content, **({"name": self.name} if self.name else {})}


class Chat(_OpenAiBody):
    messages: list[Message] = Field(default_factory=list, fail_fast=True)
    chat_template_kwargs: dict[str, Any] | None = None
    #: As in SGLang, they take the place of the rendered messages.
    input_ids: Any = None

    def inputs(self, intake: Intake, leftovers: Leftovers) -> Inputs:
        if len(self.messages) > intake.context_length:
            raise ValueError(
                f"the request is too long: {len(self.messages)} messages, for a context length "
                f"of {intake.context_length} tokens"
            )
        images: list[str] = []
        params, variables = self._sampling_params(None), self.chat_template_kwargs or {}
        messages = [message.for_template(images, intake.takes_images) for message in self.messages]
        if (ids := self.input_ids) is not None:
            if not isinstance(ids, list) or (ids and isinstance(ids[0], list)):
                raise TypeError("input_ids must be one list of token ids")
            return Inputs(None, ids, params, images)
        text = intake.render_chat(messages, **{"add_generation_prompt": True, **variables})
        if images:
            return Inputs(text, None, params, images)
        return Inputs(None, intake.encode(text, add_special_tokens=False), params)

    def writer(self, model: str) -> Writer:
        return ChatWriter(model, self._include_usage)

"""Text to token ids and back, as the checkpoint's tokenizer files define it."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.chat_template import ChatTemplate, read_chat_template
from sgl_prebuilt.inference.checkpoint import read_json, read_text

_LONG_TEXT = 16_000


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        text = read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # tokenizers raises plain Exception
            raise CheckpointError(f"{path} is truncated or damaged: {error}") from error
        # Training scripts leave these switched on in the file, and they would cut prompts short.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

        config = read_json(folder / "tokenizer_config.json", optional=True)
        self._special = _special_tokens(
            read_json(folder / "special_tokens_map.json", optional=True)
        )
        self._special.update(_special_tokens(config))
        self._template_source = read_chat_template(folder, config)

    @property
    def has_chat_template(self) -> bool:
        return self._template_source is not None

    @property
    def eos_id(self) -> int | None:
        found: int | None = self._tokenizer.token_to_id(self._special.get("eos_token", ""))
        return found

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A text that starts with the BOS token, as a rendered chat does, gets no second one."""
        if (bos := self._special.get("bos_token")) and text.startswith(bos):
            add_special_tokens = False
        if len(text) > _LONG_TEXT:  # only this form lets other threads run meanwhile
            batch = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
            return list(batch[0].ids)
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens))

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        return self._template.render(messages, {**self._special, **variables})

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if self._template_source is None:
            raise ValueError("this model has no chat template; give it a plain prompt")
        return ChatTemplate(self._template_source)


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    values = {key: value for key, value in config.items() if key.endswith("_token")}
    contents = {key: v.get("content") if isinstance(v, dict) else v for key, v in values.items()}
    return {key: content for key, content in contents.items() if isinstance(content, str)}

"""Text to token ids and back, as the checkpoint's tokenizer files define it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.checkpoint.files import read_json_text
from sgl_prebuilt.inference.checkpoint.json_fields import read_settings
from sgl_prebuilt.inference.text.chat_template import ChatTemplate, read_chat_templates
from sgl_prebuilt.inference.text.spelling import Spelling
from sgl_prebuilt.inference.text.stream import ByteTokens, TextStream
from sgl_prebuilt.inference.text.tokenizer_settings import apply_settings

_LONG_TEXT = 16_000


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        text = read_json_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # tokenizers raises plain Exception
            raise CheckpointError(f"{path} is truncated or damaged: {error}") from error
        # Training scripts leave these switched on in the file, and they would cut prompts short.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        # The same goes for BPE dropout, which would encode a prompt differently each time.
        if getattr(self._tokenizer.model, "dropout", None):
            self._tokenizer.model.dropout = None

        config = read_settings(folder / "tokenizer_config.json", optional=True)
        self._special = apply_settings(self._tokenizer, folder, config)
        added = self._tokenizer.get_added_tokens_decoder()
        #: By id, the tokens that `skip_special_tokens` drops.
        self.special_texts: dict[int, str] = {i: t.content for i, t in added.items() if t.special}
        self._byte_tokens = ByteTokens(self._tokenizer)
        self.spell = Spelling(self._tokenizer, self._byte_tokens)
        self._template_sources = read_chat_templates(folder, config)
        self._templates: dict[str, ChatTemplate] = {}

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template_sources)

    @property
    def eos_id(self) -> int | None:
        found: int | None = self._tokenizer.token_to_id(self._special.get("eos_token", ""))
        return found

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A text that starts with the BOS token, as a rendered chat does, gets no second one."""
        if (bos := self._special.get("bos_token")) and text.startswith(bos):
            add_special_tokens = False
        if len(text) > _LONG_TEXT:  # only the batch form releases the GIL
            batch = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
            return list(batch[0].ids)
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: list[int], *, skip_special_tokens: bool) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens))

    def text_stream(self, context: Sequence[int]) -> TextStream:
        return TextStream(self._tokenizer, self._byte_tokens, context)

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        sources = self._template_sources
        if not sources:
            raise ValueError("this model has no chat template; give it a plain prompt")
        uses_tools = variables.get("tools") is not None and "tool_use" in sources
        name = "tool_use" if uses_tools else "default"
        if name not in sources:
            raise CheckpointError(
                f"none of the model's chat templates is named default: it has {', '.join(sources)}"
            )
        if name not in self._templates:
            self._templates[name] = ChatTemplate(sources[name])
        return self._templates[name].render(messages, {**self._special, **variables})

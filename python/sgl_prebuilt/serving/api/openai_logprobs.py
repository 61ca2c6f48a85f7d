"""Log-probabilities in the two shapes that OpenAI has for them.

A token that is only part of a character is named by its bytes, after `bytes:`, and one that the
tokenizer lacks by its id, as in `token_id:7`. `text_offset` counts characters of the choice's
`text`, which echoes a prompt as it was sent.
"""

import codecs
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from sgl_prebuilt.inference.requests.logprobs import TokenScore
from sgl_prebuilt.inference.text.spelling import name_by_id

Scored = list[tuple[int, TokenScore | None]]
Spell = Callable[[int], bytes]
#: An answer may have millions of entries, so those of one token share their name and bytes.
_SHARED_SPELLINGS = 2**16
_CONTINUATION_BYTES = range(0x80, 0xC0)


def for_chat(scored: Scored, spell: Spell) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        piece = spell(token)
        return {"token": _name(piece), "logprob": logprob, "bytes": _byte_values(piece)}

    content = [
        entry(token, score.logprob)
        | {"top_logprobs": list(map(entry, score.top_ids, score.top_logprobs))}
        for token, score in scored
        if score
    ]
    return {"content": content, "refusal": None}


def for_completion(scored: Scored, offsets: list[int], spell: Spell) -> dict[str, Any]:
    def likeliest(token: int, score: TokenScore) -> dict[str, float]:
        """The chosen token is always among them. Of two with one name, the likelier is kept."""
        named: dict[str, float] = {}
        for other, logprob in zip(
            [*score.top_ids, token], [*score.top_logprobs, score.logprob], strict=True
        ):
            named.setdefault(_name(spell(other)), logprob)
        return named

    return {
        "tokens": [_name(spell(token)) for token, _ in scored],
        "token_logprobs": [score and score.logprob for _, score in scored],
        "top_logprobs": [score and likeliest(token, score) for token, score in scored],
        "text_offset": offsets,
    }


class TextOffsets:
    """Follows tokens through their decoded text, and tells at which character each starts."""

    def __init__(self, hidden: frozenset[int], start: int = 0) -> None:
        """The text lacks the tokens in `hidden`. `start` is added to each offset."""
        self._hidden, self._start, self._at = hidden, start, 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def follow(self, tokens: list[int], text: str, spell: Spell, *, is_whole: bool) -> list[int]:
        """Until it is whole, `text` may lag behind the tokens. Then it may end before them."""
        offsets = []
        for token in tokens:
            spelling = spell(token)
            if token in self._hidden or spelling == name_by_id(token):
                spelling = b""
            if spelling and spelling[0] not in _CONTINUATION_BYTES:
                # An unfinished character before this token has become U+FFFD.
                self._at += len(self._utf8.decode(b"", final=True))
            offsets.append(self._start + (min(self._at, len(text)) if is_whole else self._at))
            piece = self._utf8.decode(spelling)
            # Some tokenizers put a space before a text.
            dropped = piece.startswith(" ") and text[self._at : self._at + 1] not in (" ", "")
            self._at += len(piece) - dropped
        return offsets


@lru_cache(_SHARED_SPELLINGS)
def _byte_values(piece: bytes) -> tuple[int, ...]:
    return tuple(piece)


@lru_cache(_SHARED_SPELLINGS)
def _name(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

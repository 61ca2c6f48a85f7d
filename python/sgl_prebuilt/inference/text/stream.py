"""Turns tokens into text one at a time, always cut between characters."""

import codecs
from collections import deque
from collections.abc import Sequence
from itertools import chain

import tokenizers
from tokenizers.decoders import DecodeStream

#: A character has at most four bytes, so it starts within this many tokens of its end.
CONTEXT_TOKENS = 4
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class ByteTokens:
    """The tokens such as `<0xE9>` of a byte-fallback tokenizer. Empty for any other."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        ids = {byte: tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256)}
        found = {byte: token for byte, token in ids.items() if token is not None}
        sample = [found[byte] for byte in _REPLACEMENT.encode() if byte in found]
        falls_back = len(sample) == 3 and tokenizer.decode(sample) == _REPLACEMENT
        self.token_of: dict[int, int] = found if falls_back else {}
        self.byte_of = {token: byte for byte, token in self.token_of.items()}


class TextStream:
    """The pieces that it returns join to the decoded whole, with U+FFFD for invalid UTF-8.

    `context` is the last tokens of the prompt. They are needed because a tokenizer may drop a
    leading space, and because a prompt may end inside a character. If the output completes that
    character, it belongs to the output.
    """

    def __init__(
        self, tokenizer: tokenizers.Tokenizer, byte_tokens: ByteTokens, context: Sequence[int]
    ) -> None:
        self._tokenizer, self._byte_tokens = tokenizer, byte_tokens
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._inside_character = False
        #: None while the text ends in a U+FFFD, which the next token may yet complete.
        self._stream: DecodeStream | None = DecodeStream(skip_special_tokens=False)
        self._recent: deque[list[int]] = deque(maxlen=CONTEXT_TOKENS)
        self._broken_in_context = 0
        for token in context:
            self.push(token)
        self._broken_in_context = (self._stream is None) + self._inside_character

    def push(self, token: int) -> str:
        if self._inside_character or token in self._byte_tokens.byte_of:
            ids = self._whole_characters(token)
            return self._decode(ids) if ids else ""
        return self._decode([token])

    def flush(self) -> str:
        """Call at the end. Returns U+FFFD for an incomplete last character."""
        return self._after_context(_REPLACEMENT * ((self._stream is None) + self._inside_character))

    def _whole_characters(self, token: int) -> list[int]:
        """Buffers byte tokens, and returns only valid UTF-8. Given one invalid byte, the tokenizer
        would decode all the byte tokens around it as U+FFFD."""
        byte = self._byte_tokens.byte_of.get(token)
        if byte is None and self._tokenizer.id_to_token(token) is None:
            return []
        text = self._utf8.decode(b"" if byte is None else bytes([byte]), final=byte is None)
        self._inside_character = bool(self._utf8.getstate()[0])
        ids = [self._byte_tokens.token_of[byte] for byte in text.encode()]
        return [*ids, token] if byte is None else ids

    def _decode(self, ids: list[int]) -> str:
        piece = None
        if self._stream is not None:
            try:  # noqa: SIM105 (this runs for every token)
                piece = self._stream.step(self._tokenizer, ids)
            except Exception:  # tokenizers raises it if the new text does not start with the old
                pass
        if piece is None:
            piece = self._decode_behind_recent(ids)
        else:
            self._recent.append(ids)
        return self._after_context(piece) if self._broken_in_context else piece

    def _decode_behind_recent(self, ids: list[int]) -> str:
        """Decodes without the DecodeStream, which is recreated once a character is complete.

        While the text ends in U+FFFD, a DecodeStream returns nothing, and decodes all its pending
        tokens again at each step.
        """
        recent = list(chain.from_iterable(self._recent))
        before, after = (
            self._tokenizer.decode(tokens, skip_special_tokens=False)
            for tokens in (recent, recent + ids)
        )
        if self._tokenizer.id_to_token(ids[-1]) is not None:  # models pad their vocabulary
            self._recent.append(ids)
        start, waits = len(before) - (self._stream is None), after.endswith(_REPLACEMENT)
        recent = list(chain.from_iterable(self._recent))
        self._stream = None if waits else DecodeStream(recent, skip_special_tokens=False)
        return str(after[start : len(after) - waits])

    def _after_context(self, piece: str) -> str:
        """Drops the U+FFFD of a prompt's incomplete last character from the output."""
        while piece and self._broken_in_context:
            self._broken_in_context = self._broken_in_context - 1 if piece[0] == _REPLACEMENT else 0
            piece = piece.removeprefix(_REPLACEMENT)
        return piece

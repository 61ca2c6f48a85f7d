"""Turns a request's tokens into text as they come, and watches for its stop strings."""

from sgl_prebuilt.inference.sampling_params import SamplingParams
from sgl_prebuilt.inference.tokenizer import Tokenizer

#: A character has at most four bytes, so a longer run of broken ones is really broken.
_MAX_PENDING_TOKENS = 16


class OutputText:
    """What `settled` has shown is never taken back.

    Tokens are decoded behind those just before them (at first, the prompt's last), since a
    tokenizer may drop the leading space of whatever it is given.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], params: SamplingParams) -> None:
        self._tokenizer, self._params = tokenizer, params
        self._context = prompt[-4:]
        self._pending: list[int] = []
        self._longest_stop = max(map(len, params.stop), default=0)
        self._text = ""
        self._finished = False
        self.matched_stop: str | None = None

    @property
    def settled(self) -> str:
        """The text so far, less an ending that may yet grow into a stop string."""
        if self._finished or self._params.no_stop_trim:
            return self._text
        for start in range(max(len(self._text) - self._longest_stop + 1, 0), len(self._text)):
            if any(stop.startswith(self._text[start:]) for stop in self._params.stop):
                return self._text[:start]
        return self._text

    def push(self, token: int) -> None:
        self._pending.append(token)
        piece = self._decode_pending()
        if (
            not piece.endswith("\N{REPLACEMENT CHARACTER}")
            or len(self._pending) >= _MAX_PENDING_TOKENS
        ):
            self._commit(piece)

    def finish(self) -> None:
        if self._pending:
            self._commit(self._decode_pending())
        self._finished = True

    def _decode_pending(self) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        return after[len(before) :] if after.startswith(before) else self._decode(self._pending)

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=self._params.skip_special_tokens)

    def _commit(self, piece: str) -> None:
        if piece:
            self._context = self._pending
        self._pending = []
        searched = max(len(self._text) - self._longest_stop + 1, 0)
        self._text += piece
        found = [(at, s) for s in self._params.stop if (at := self._text.find(s, searched)) >= 0]
        if found:
            at, self.matched_stop = min(found)
            self._text = self._text[
                : at + (len(self.matched_stop) if self._params.no_stop_trim else 0)
            ]

"""Decodes a request's tokens as they are generated, and ends the text at a stop string."""

from bisect import bisect_left
from itertools import islice

from sgl_prebuilt.inference.requests.sampling_params import SamplingParams
from sgl_prebuilt.inference.text.stream import CONTEXT_TOKENS
from sgl_prebuilt.inference.text.tokenizer import Tokenizer


class OutputText:
    """`settled` only grows, so it is safe to stream.

    Stop strings are matched against the text with its special tokens, even if those are hidden.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], params: SamplingParams) -> None:
        self._hidden = tokenizer.special_texts if params.skip_special_tokens else {}
        backwards = (token for token in reversed(prompt) if token not in self._hidden)
        self._stream = tokenizer.text_stream(list(islice(backwards, CONTEXT_TOKENS))[::-1])
        self._stops, self._keeps_stop = sorted(params.stop), params.no_stop_trim
        self._longest_stop = max(map(len, params.stop), default=0)
        self._pieces: list[str] = []
        #: The text after `_pieces`, in which a stop string could still start.
        self._tail = ""
        #: For each character of `_tail`: that character, or "" if it is part of a hidden token.
        self._tail_shown: list[str] = []
        self.matched_stop: str | None = None

    @property
    def settled(self) -> str:
        """The text so far, without any suffix that could be the start of a stop string."""
        self._pieces = ["".join(self._pieces)]
        return self._pieces[0] + "".join(self._tail_shown[: self._start_of_possible_stop()])

    def push(self, token: int) -> None:
        if token in self._hidden:
            self._add(self._hidden[token], shown=False)
        else:
            self._add(self._stream.push(token), shown=True)

    def finish(self) -> None:
        if not self.matched_stop:
            self._add(self._stream.flush(), shown=True)
        self._settle(len(self._tail))

    def _add(self, piece: str, *, shown: bool) -> None:
        if not self._stops:
            self._pieces.append(piece if shown else "")
            return
        self._tail += piece
        self._tail_shown += piece if shown else [""] * len(piece)
        if found := [(self._tail.index(stop), stop) for stop in self._stops if stop in self._tail]:
            start, self.matched_stop = min(found)
            del self._tail_shown[start + (len(self.matched_stop) if self._keeps_stop else 0) :]
            self._settle(len(self._tail))
        elif len(self._tail) >= self._longest_stop:
            self._settle(len(self._tail) - self._longest_stop + 1)

    def _settle(self, count: int) -> None:
        self._pieces.append("".join(self._tail_shown[:count]))
        self._tail = self._tail[count:]
        del self._tail_shown[:count]

    def _start_of_possible_stop(self) -> int:
        for start in range(0 if self._keeps_stop else len(self._tail)):
            ending = self._tail[start:]
            index = bisect_left(self._stops, ending)
            if index < len(self._stops) and self._stops[index].startswith(ending):
                return start
        return len(self._tail)

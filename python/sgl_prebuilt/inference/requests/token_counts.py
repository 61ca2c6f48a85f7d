"""The tokens whose logits a request changes: those with a bias, and those that it has generated."""

from array import array

from sgl_prebuilt.inference.requests.sampling_params import SamplingParams


class TokenCounts:
    """Arrays with an entry for each distinct token, ready to be copied to the device."""

    def __init__(self, params: SamplingParams) -> None:
        self._penalises = params.penalises
        self.tokens = array("i", [token for token, _ in params.logit_bias])
        self.biases = array("f", [bias for _, bias in params.logit_bias])
        self.counts = array("i", [0]) * len(self.tokens)
        self._place_of = {token: place for place, token in enumerate(self.tokens)}

    def add(self, token: int) -> None:
        if not self._penalises:
            return
        if token not in self._place_of:
            self._place_of[token] = len(self.tokens)
            self.tokens.append(token)
            self.biases.append(0)
            self.counts.append(0)
        self.counts[self._place_of[token]] += 1

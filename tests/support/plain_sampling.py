"""Penalties and biases, written out one token at a time."""

from collections import Counter

import torch


def with_penalties(logits, output, frequency=0, presence=0, repetition=1, bias=None):
    values = logits.tolist()
    for token, count in Counter(output).items():
        values[token] -= frequency * count + presence
        values[token] *= repetition if values[token] < 0 else 1 / repetition
    for token, amount in (bias or {}).items():
        values[int(token)] += amount
    return torch.tensor(values, dtype=torch.float64, device=logits.device)

"""A step's inputs, packed so that one copy takes them to the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from sgl_prebuilt.inference.requests.request import Request

Field = tuple[torch.dtype, int]

_ALIGNMENT = 16


class PackedInputs:
    """Named 1-D arrays on the host, and tensors at fixed addresses that `upload` fills from them.

    The host side is pageable on purpose: the driver takes its own copy before `upload` returns, so
    the next step may be written while this one waits in the stream.
    """

    def __init__(self, fields: Mapping[str, Field], device: torch.device) -> None:
        spans, size = {}, 0
        for name, (dtype, count) in fields.items():
            spans[name] = slice(size, size + count * dtype.itemsize)
            size = spans[name].stop + -spans[name].stop % _ALIGNMENT
        # torch.zeros would wake a thread on every core for a large step, and leave them spinning.
        self._source = torch.from_numpy(np.zeros(size, np.uint8))
        self._target = torch.empty(size, dtype=torch.uint8, device=device)
        self.host: dict[str, np.ndarray[Any, Any]] = {
            name: self._source[spans[name]].view(dtype).numpy()
            for name, (dtype, _) in fields.items()
        }
        self.device = {
            name: self._target[spans[name]].view(dtype) for name, (dtype, _) in fields.items()
        }

    def fill(self, name: str, values: Sequence[float]) -> None:
        array = self.host[name]
        array[: len(values)] = values
        array[len(values) :] = 0

    def upload(self) -> None:
        self._target.copy_(self._source, non_blocking=True)


def bucket(size: int, step: int) -> int:
    """Rounds up to limit the number of graphs: to a power of two, and past 8 to a multiple.

    Up to 64, `fused_linear` costs by eights of tokens. Above that, the multiple is of `step`.
    """
    if size <= 8:
        return 1 << (size - 1).bit_length()
    return size + -size % (8 if size <= 64 else step)


def step_fields(requests: int, max_pages: int) -> dict[str, Field]:
    return {
        "seq_lens": (torch.int32, requests),
        "temperature": (torch.float32, requests),
        "top_k": (torch.int32, requests),
        "top_p": (torch.float32, requests),
        "min_p": (torch.float32, requests),
        "seeds": (torch.int64, requests),
        "table": (torch.int32, requests * max_pages),
    }


def fill_sampling(inputs: PackedInputs, requests: Sequence[Request]) -> None:
    inputs.fill("temperature", [request.params.temperature for request in requests])
    inputs.fill("top_k", [min(request.params.top_k, 2**31 - 1) for request in requests])
    inputs.fill("top_p", [request.params.top_p for request in requests])
    inputs.fill("min_p", [request.params.min_p for request in requests])
    inputs.fill("seeds", [(request.seed + 2**63) % 2**64 - 2**63 for request in requests])

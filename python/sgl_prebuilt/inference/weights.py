"""Fills a model's tensors from a checkpoint, which must supply each of them and nothing else."""

from pathlib import Path

import torch
from torch import Tensor

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.checkpoint import read_tensors

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


class Weights:
    """Allocates tensors, and remembers which of the checkpoint's go where."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._destinations: dict[str, Tensor] = {}

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._device)

    def expect(self, name: str, destination: Tensor) -> Tensor:
        self._destinations[name] = destination
        return destination

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.expect(name, self.empty(*shape))

    def stacked(self, rows_by_name: dict[str, int], *shape: int) -> Tensor:
        """Several of the checkpoint's tensors as one, so that one product serves them all."""
        whole = self.empty(sum(rows_by_name.values()), *shape)
        for name, part in zip(rows_by_name, whole.split(list(rows_by_name.values())), strict=True):
            self.expect(name, part)
        return whole

    def load(self, folder: Path, *, tied: bool) -> Tensor:
        """Returns the output projection, which may be the embedding itself."""
        missing = dict(self._destinations)
        embedding, head = missing[_EMBEDDING], None
        for saved_name, tensor in read_tensors(folder):
            name = saved_name.removeprefix("model.")
            if name.endswith("rotary_emb.inv_freq"):
                continue
            if name == _HEAD:
                destination = head = torch.empty_like(embedding)
            elif name in missing:
                destination = missing.pop(name)
            else:
                raise CheckpointError(
                    f"{folder}: the tensor {saved_name} is repeated, or has no place in the model "
                    "that config.json describes"
                )
            if tensor.shape != destination.shape or tensor.dtype not in _FLOATS:
                raise CheckpointError(
                    f"{folder}: {saved_name} is {tensor.dtype} {list(tensor.shape)}, but "
                    f"config.json calls for unquantised floats of shape {list(destination.shape)}"
                )
            destination.copy_(tensor)

        # A tied checkpoint may hold either name, or both; if they differ, it was not really tied.
        if tied and head is not None and missing.pop(_EMBEDDING, None) is not None:
            embedding.copy_(head)
        if tied and (head is None or torch.equal(head, embedding)):
            head = embedding
        if missing or head is None:
            names = list(missing) or [_HEAD]
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise CheckpointError(f"{folder} lacks the tensors {', '.join(names[:3])}{more}")
        return head

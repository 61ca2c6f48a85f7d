"""gpt-oss's experts, each stack of which is saved as MXFP4 blocks and their exponents."""

import re
from collections.abc import Container, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.checkpoint.four_bit_sources import Filler, FourBitSource, Packing
from sgl_prebuilt.inference.checkpoint.fp8_sources import Parts
from sgl_prebuilt.inference.checkpoint.matrix import Matrix, gates_first
from sgl_prebuilt.ops.common.packed_weights import pack_mxfp4

GROUP_SIZE = 32
_PIECE = re.compile(r"(.*\.experts\.(?:gate_up|down)_proj)_(blocks|scales)")


class Mxfp4Source(FourBitSource):
    def __init__(self, folder: Path | None) -> None:
        """With no folder, the weights are random."""
        self._folder = folder

    def packing_of(self, parts: Parts, partner: Parts | None) -> Packing | None:
        return Packing(GROUP_SIZE, is_mxfp4=True) if partner else None

    def gather(
        self, tensors: Iterator[tuple[str, Tensor]], expected: Container[str]
    ) -> Iterator[tuple[str, Tensor | Filler]]:
        waiting: dict[str, dict[str, Tensor]] = {}
        for name, tensor in tensors:
            if not (match := _PIECE.fullmatch(name)):
                yield name, tensor
                continue
            stack, kind = match.groups()
            waiting.setdefault(stack, {})[kind] = tensor
            if len(waiting[stack]) == 2:
                yield stack, partial(self._fill, stack, waiting.pop(stack))
        for stack, pieces in waiting.items():
            absent = "scales" if "blocks" in pieces else "blocks"
            raise CheckpointError(f"{self._folder} lacks the tensor {stack}_{absent}")

    def _fill(self, name: str, pieces: dict[str, Tensor], destination: Matrix) -> None:
        assert destination.packed
        blocks, scales = pieces["blocks"], pieces["scales"]
        experts, rows, width = destination.shape
        groups = [experts, rows, width // GROUP_SIZE]
        for kind, tensor, shape in (
            ("blocks", blocks, [*groups, GROUP_SIZE // 2]),
            ("scales", scales, groups),
        ):
            if tensor.dtype is not torch.uint8 or list(tensor.shape) != shape:
                raise CheckpointError(
                    f"{self._folder}: {name}_{kind} is {tensor.dtype} {list(tensor.shape)}, but "
                    f"config.json calls for {torch.uint8} {shape}"
                )
        device, dtype = destination.values.device, destination.packed.scales.dtype
        for index in range(experts):  # one at a time, since packing takes several times the room
            codes, exponents = (saved[index].to(device) for saved in (blocks, scales))
            if destination.is_saved_interleaved:
                codes, exponents = gates_first(codes, 0), gates_first(exponents, 0)
            try:
                packed = pack_mxfp4(codes, exponents, dtype)
            except ValueError as error:
                raise CheckpointError(
                    f"{self._folder}: a scale in {name}_scales is NaN or too large: {error}"
                ) from error
            destination.expert(index).fill_packed(packed)

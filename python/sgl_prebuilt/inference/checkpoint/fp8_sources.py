"""Which of a model's matrices are kept in FP8, and where their scales come from.

The tensors themselves say which layers are FP8. An FP8 embedding, head or router is dequantised as
it loads. So is a stack of Q, K and V, or of gate and up, with a warning, if only some of its parts
are FP8 or a part other than the last ends inside a block.
"""

import logging
import re
from pathlib import Path

import torch
from torch import Tensor

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.checkpoint.files import read_tensors
from sgl_prebuilt.inference.checkpoint.matrix import Form, scales_shape
from sgl_prebuilt.inference.checkpoint.quantization import Fp8Config
from sgl_prebuilt.ops.common.fp8_scales import BLOCK, FP8, dequantise

#: For each tensor that a matrix is made of, its name and its shape.
Parts = dict[str, tuple[int, ...]]

#: Despite its name, `weight_scale_inv` multiplies the values, as `weight_scale` does.
_SCALE = re.compile(r"(.*(?:\.weight|experts\.(?:gate_up|down)_proj))_scale(?:_inv)?")
#: Inputs get scales of their own as they come. kv_scales.py reads those of the KV cache.
UNUSED_SCALE = re.compile(r".*[._](?:input|activation|output|q|k|v|kv|prob)_scale")
#: Gemma 3's vision tower, which nothing runs.
UNUSED_VISION = ("vision_tower.", "multi_modal_projector.")
_WRAPPERS = re.compile(r"^((text_|language_)?model\.)+")


class Fp8Source:
    """For weights that are quantised as they load, or are random."""

    def __init__(self, config: Fp8Config) -> None:
        self.config = config

    def form_of(self, parts: Parts, stacked: Parts | None = None) -> Form | None:
        """None means unquantised. Any one of `stacked` may be saved in place of `parts`."""
        return "block" if self.config.by_block and _start_at_blocks(parts) else "row"

    def is_extra(self, name: str, tensor: Tensor) -> bool:
        """Whether a checkpoint's tensor is no weight of its own."""
        return False

    def take_scales(self, name: str, tensor: Tensor) -> Tensor | None:
        return None

    def check_all_taken(self) -> None:
        pass


class Fp8Checkpoint(Fp8Source):
    """Reads all the scales first, since they can be in another shard than their weights."""

    def __init__(self, config: Fp8Config, folder: Path) -> None:
        super().__init__(config)
        self._folder, self._warned = folder, False
        self._scales: dict[str, Tensor] = {}
        for name, scales in read_tensors(folder, _SCALE.fullmatch):
            weight = own_name(_SCALE.sub(r"\1", name))
            if weight.startswith(UNUSED_VISION):
                continue
            if weight in self._scales or not scales.is_floating_point():
                raise CheckpointError(f"{folder}: {name} is repeated, or does not hold floats")
            if scales.dim() == 4 and scales.shape[1::2] == (1, 1):  # ModelOpt's blocks
                scales = scales[:, 0, :, 0]
            self._scales[weight] = scales.to(torch.float32, copy=True)

    def form_of(self, parts: Parts, stacked: Parts | None = None) -> Form | None:
        parts = {name: s for name, s in (stacked or {}).items() if name in self._scales} or parts
        if not (saved := [name for name in parts if name in self._scales]):
            return None
        possible: set[Form] = {"row", "block"} if _start_at_blocks(parts) else {"row"}
        for name in saved:
            possible &= self._forms(name, parts[name])
        if possible and len(saved) == len(parts):
            return max(possible)
        if not self._warned:
            self._warned = True
            logging.getLogger("sgl_prebuilt").warning(
                "%s, and maybe other tensors, will be dequantised: it is stacked with tensors "
                "that are not FP8, or whose scales do not line up with its own",
                saved[0],
            )
        return None

    def is_extra(self, name: str, tensor: Tensor) -> bool:
        is_zero = name.endswith("_zero_point") and not tensor.float().any()
        return is_zero or bool(_SCALE.fullmatch(name) or UNUSED_SCALE.fullmatch(name))

    def take_scales(self, name: str, tensor: Tensor) -> Tensor | None:
        if (name in self._scales) != (tensor.dtype is FP8):
            raise CheckpointError(
                f"{self._folder}: {name} is {tensor.dtype}, and has "
                f"{'a' if name in self._scales else 'no'} scale; a scale goes with {FP8}"
            )
        if name not in self._scales:
            return None
        self._forms(name, tuple(tensor.shape))
        scales = _with_dimensions(self._scales.pop(name), tensor.dim())
        if not scales.isfinite().all():
            raise CheckpointError(f"{self._folder}: a scale of {name} is NaN or infinite")
        # A zero is right for weights that are all zero, as pruning leaves them.
        if not scales.all() and dequantise(tensor, scales == 0).any():
            raise CheckpointError(
                f"{self._folder}: a scale of {name} is zero, but the weights that it scales are "
                "not; the checkpoint is damaged, or was saved before it was calibrated"
            )
        return scales

    def check_all_taken(self) -> None:
        for name in self._scales:
            raise CheckpointError(f"{self._folder} has a scale for {name}, but not that tensor")

    def _forms(self, name: str, shape: tuple[int, ...]) -> set[Form]:
        """The forms that the tensor's scales can be stored in."""
        scales, (*stack, rows, width) = self._scales[name], shape if shape[1:] else (0, *shape)
        given = tuple(_with_dimensions(scales, len(shape)).shape)
        every: tuple[Form, ...] = "row", "block"
        if shape[1:] and given in ((*stack, 1, 1), (1,) * len(shape)):
            return set(every)
        if forms := {form for form in every if given == (*stack, *scales_shape(form, rows, width))}:
            return forms
        raise CheckpointError(
            f"{self._folder}: the scales of {name} have shape {list(scales.shape)}; for "
            f"{list(shape)} there must be one, one for each row, or one for each {BLOCK} x {BLOCK}"
        )


def own_name(saved_name: str) -> str:
    """Without the prefixes of the classes that wrap the decoder."""
    return _WRAPPERS.sub("", saved_name)


def _with_dimensions(scales: Tensor, count: int) -> Tensor:
    return scales.reshape((*scales.shape, *(1,) * (count - scales.dim())))


def _start_at_blocks(parts: Parts) -> bool:
    return all(shape[-2] % BLOCK == 0 for shape in list(parts.values())[:-1])

"""Fills a model's tensors from a checkpoint, which must supply each of them and nothing else."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.checkpoint.config import ModelConfig, MoeConfig
from sgl_prebuilt.inference.checkpoint.experts import ExpertWeights, expect_experts
from sgl_prebuilt.inference.checkpoint.files import read_tensors
from sgl_prebuilt.inference.checkpoint.four_bit_sources import Filler, FourBitSource
from sgl_prebuilt.inference.checkpoint.fp8_sources import UNUSED_VISION, Fp8Source, Parts, own_name
from sgl_prebuilt.inference.checkpoint.kv_scales import is_for_the_cache
from sgl_prebuilt.inference.checkpoint.matrix import Matrix, scales_shape
from sgl_prebuilt.ops.common.fp8_scales import FP8

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
#: SmolVLM's, which transformers loads.
_VISION = ("vision_model.", "connector.")


class Weights:
    """Allocates the model's tensors, and maps the checkpoint's tensor names to them."""

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        source: Fp8Source | FourBitSource | None = None,
    ) -> None:
        self._dtype, self._device = dtype, device
        self._fp8 = source if isinstance(source, Fp8Source) else None
        self._four_bit = source if isinstance(source, FourBitSource) else None
        #: Where each of the checkpoint's tensors goes. Vectors are here too.
        self.matrices: dict[str, Matrix] = {}
        self._aliases: dict[str, tuple[Matrix, list[str]]] = {}

    def alias(self, name: str, destination: Matrix, instead_of: list[str]) -> None:
        """Accepts the one tensor `name` in place of the tensors `instead_of`."""
        self._aliases[name] = destination, instead_of

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """One that is never kept quantised. It has the model's dtype, unless it is given one."""
        self.matrices[name] = Matrix(self._empty(shape, dtype))
        return self.matrices[name].values

    def matrix(
        self,
        shape: tuple[int, ...],
        parts: Parts,
        stacked: Parts | None = None,
        partner: Parts | None = None,
    ) -> Matrix:
        """Allocates a matrix in the format that suits the tensors that will fill it.

        Any one of `stacked` may be saved in place of `parts`. `partner` has the parts of the other
        matrix of a layer's experts: either both have four bits, or neither has.
        """
        if self._four_bit and (packing := self._four_bit.packing_of(parts, partner)):
            return packing.allocate(shape, self._dtype, self._device)
        form = self._fp8.form_of(parts, stacked) if self._fp8 else None
        if not (self._fp8 and form):
            return Matrix(self._empty(shape))
        scales = self._empty((*shape[:-2], *scales_shape(form, *shape[-2:])), torch.float32)
        return Matrix(self._empty(shape, FP8), scales, self._fp8.config.quantises_inputs)

    def projection(
        self, outputs: dict[str, int], inputs: int, bias: bool
    ) -> tuple[Matrix, Tensor | None]:
        """The weight and bias of several projections of one input, stacked for a single GEMM."""
        rows = list(outputs.values())
        parts: Parts = {f"{name}.weight": (count, inputs) for name, count in outputs.items()}
        weight = self.matrix((sum(rows), inputs), parts)
        self.matrices.update(zip(parts, weight.split(rows), strict=True))
        if not bias:
            return weight, None
        biases, names = Matrix(self._empty((sum(rows),))), [f"{name}.bias" for name in outputs]
        self.matrices.update(zip(names, biases.split(rows), strict=True))
        return weight, biases.values

    def experts(self, config: ModelConfig, moe: MoeConfig, layer: str) -> ExpertWeights:
        return expect_experts(self, config, moe, layer)

    def randomise(self, *, tied: bool) -> Tensor:
        """Instead of `load`, for benchmarks."""
        embedding = self.matrices[_EMBEDDING].values
        head = embedding if tied else self.tensor(_HEAD, *embedding.shape)
        generator = torch.Generator(self._device).manual_seed(0)
        for name, matrix in self.matrices.items():
            matrix.randomise(1 if "norm" in name else 0, 0.02, generator)
        return head

    def load(self, folder: Path, *, tied: bool, has_vision: bool = False) -> Tensor:
        """Returns the output projection, which may be the embedding itself."""
        missing, fp8 = dict(self.matrices), self._fp8
        embedding, head = missing[_EMBEDDING].values, None
        for saved_name, saved in self._read(folder, has_vision):
            name = own_name(saved_name)
            if name == _HEAD:
                head = torch.empty_like(embedding)
                destination = Matrix(head)
            elif name in missing:
                destination = missing.pop(name)
            elif name in self._aliases and missing.keys() >= set(self._aliases[name][1]):
                destination, replaced = self._aliases[name]
                for part in replaced:
                    del missing[part]
            elif name.endswith((".g_idx", ".qweight", ".weight_g_idx", ".weight_packed")):
                raise CheckpointError(
                    f"{folder}: {saved_name} is of a packed layer, but config.json has no "
                    "quantization_config for its format"
                )
            else:
                raise CheckpointError(
                    f"{folder}: the tensor {saved_name} is repeated, or has no place in the model "
                    "that config.json describes"
                )
            if isinstance(saved, Tensor):
                self._fill(destination, saved, folder, saved_name)
            else:
                saved(destination)

        # A tied checkpoint may hold either name, or both; if they differ, it was not really tied.
        if tied and head is not None and missing.pop(_EMBEDDING, None) is not None:
            embedding.copy_(head)
        if tied and (head is None or torch.equal(head, embedding)):
            head = embedding
        if missing or head is None:
            names = list(missing) or [_HEAD]
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise CheckpointError(f"{folder} lacks the tensors {', '.join(names[:3])}{more}")
        if fp8:
            fp8.check_all_taken()
        return head

    def _read(self, folder: Path, has_vision: bool) -> Iterator[tuple[str, Tensor | Filler]]:
        """The decoder's weights, by their saved names."""
        tensors = self._decoder_tensors(folder, has_vision)
        return self._four_bit.gather(tensors, self.matrices) if self._four_bit else tensors

    def _decoder_tensors(self, folder: Path, has_vision: bool) -> Iterator[tuple[str, Tensor]]:
        for saved_name, tensor in read_tensors(folder):
            name, fp8 = own_name(saved_name), self._fp8
            is_extra = is_for_the_cache(name, tensor) or (fp8 and fp8.is_extra(name, tensor))
            if is_extra or name.endswith("rotary_emb.inv_freq"):
                continue
            if not (has_vision and name.startswith(UNUSED_VISION + _VISION)):
                yield saved_name, tensor
            elif name.startswith(_VISION) and tensor.dtype in (FP8, torch.int32):
                kind = "FP8" if tensor.dtype is FP8 else "quantised"
                raise CheckpointError(f"{folder}: the vision tower ({name}) cannot be {kind}")

    def _fill(self, destination: Matrix, tensor: Tensor, folder: Path, saved_name: str) -> None:
        scales = self._fp8.take_scales(own_name(saved_name), tensor) if self._fp8 else None
        if scales is None and tensor.dtype is FP8:
            raise CheckpointError(
                f"{folder}: {saved_name} is FP8, but config.json has no quantization_config for FP8"
            )
        if destination.packed:
            raise CheckpointError(
                f"{folder}: {saved_name} is not quantised, but this matrix must have four bits"
            )
        if tensor.shape != destination.shape or (scales is None and tensor.dtype not in _FLOATS):
            raise CheckpointError(
                f"{folder}: {saved_name} is {tensor.dtype} {list(tensor.shape)}, but "
                f"config.json calls for floats of shape {list(destination.shape)}"
            )
        destination.fill(tensor, scales)

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self._dtype, device=self._device)

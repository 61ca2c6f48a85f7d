"""Matrices of four-bit integers, from a checkpoint's tensors or at random.

The tensors themselves say which layers are quantised. A quantised embedding, head or router is
dequantised as it loads. So, with a warning, are stacked projections or a layer's experts, if only
some are quantised, or if their group sizes or activation orders differ.
"""

import logging
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.checkpoint.files import read_tensors
from sgl_prebuilt.inference.checkpoint.four_bit_sources import Filler, FourBitSource, Packing
from sgl_prebuilt.inference.checkpoint.fp8_sources import UNUSED_SCALE, Parts, own_name
from sgl_prebuilt.inference.checkpoint.int4_config import WHOLE_ROW, Int4Config
from sgl_prebuilt.inference.checkpoint.int4_layouts import layout_of
from sgl_prebuilt.inference.checkpoint.matrix import Matrix
from sgl_prebuilt.ops.common.packed_weights import BLOCK_COLUMNS, pack_int4
from sgl_prebuilt.ops.common.rows import ceil_div, round_up

_SYMMETRIC_ZERO, _LARGEST_CODE = 8, 15
#: So many weights are dequantised at once, since a whole head in fp32 would take gigabytes.
_CHUNK = 2**24


class RandomInt4(FourBitSource):
    def __init__(self, config: Int4Config) -> None:
        self._config = config

    def packing_of(self, parts: Parts, partner: Parts | None) -> Packing:
        config, width = self._config, next(iter(parts.values()))[-1]
        order = None
        if config.has_activation_order and not partner:
            order = torch.randperm(width, generator=torch.Generator().manual_seed(0))
        size = _columns(config.group_sizes[0], width)
        return Packing(size, has_zeros=not config.is_symmetric, order=order)


@dataclass
class _Outline:
    """What must be known of a quantised layer to allocate its matrix."""

    kinds: set[str] = field(default_factory=set)
    groups: int = 0
    has_zeros: bool = False
    order: Tensor | None = None


class Int4Checkpoint(FourBitSource):
    """Outlines every layer first, since a layer's tensors can be in several shards."""

    def __init__(self, config: Int4Config, folder: Path) -> None:
        self._config, self._folder, self._warned = config, folder, False
        self._layout = layout = layout_of(config)
        kinds = {layout.codes, layout.scales, layout.zeros, layout.column_groups, layout.shape}
        outlines: defaultdict[str, _Outline] = defaultdict(_Outline)
        for name, tensor in read_tensors(folder, lambda name: name.rpartition(".")[2] in kinds):
            layer, _, kind = own_name(name).rpartition(".")
            self._outline(outlines[layer], kind, tensor)
        self._outlines = dict(outlines)
        if not any(layout.codes in outline.kinds for outline in outlines.values()):
            self._refuse(
                f'its settings have quant_method = "{config.name}", but it has no {layout.codes}'
            )

    def packing_of(self, parts: Parts, partner: Parts | None) -> Packing | None:
        found = [self._packings(stack) for stack in (parts, partner) if stack]
        quantised = {name: p for packings in found for name, p in packings.items() if p}
        if not quantised:
            return None
        for name, packing in quantised.items():
            if partner and packing.order is not None:
                self._refuse(f"{name} has an activation order, which experts cannot have")
        common = [_common(list(packings.values())) for packings in found]
        if all(common):
            return common[0]
        if not self._warned:
            self._warned = True
            logging.getLogger("sgl_prebuilt").warning(
                "%s, and maybe other tensors, will be dequantised: it is stacked with tensors that "
                "are not quantised, or that have another group size or activation order",
                next(iter(quantised)),
            )
        return None

    def gather(
        self, tensors: Iterator[tuple[str, Tensor]], expected: Container[str]
    ) -> Iterator[tuple[str, Tensor | Filler]]:
        waiting: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        for saved_name, tensor in tensors:
            name = own_name(saved_name)
            layer, _, kind = name.rpartition(".")
            outline = self._outlines.get(layer)
            if outline and kind in outline.kinds:
                waiting[layer][kind] = tensor
                if waiting[layer].keys() == outline.kinds:
                    yield f"{layer}.weight", partial(self._fill, layer, waiting.pop(layer))
            elif outline and kind == "bias" and name not in expected and not tensor.any():
                continue  # AutoGPTQ gives every layer a bias
            elif not UNUSED_SCALE.fullmatch(name):
                yield saved_name, tensor
        for layer, pieces in waiting.items():
            self._refuse(f"the tensor {layer}.{next(iter(pieces))} is repeated")

    def _outline(self, outline: _Outline, kind: str, tensor: Tensor) -> None:
        """Passes over a malformed tensor, which is refused when its matrix's shape is known."""
        layout, is_matrix = self._layout, tensor.dim() == 2 and tensor.numel() > 0
        outline.kinds.add(kind)
        if kind == layout.scales and is_matrix:
            outline.groups = layout.unpack_scales(tensor).shape[1]
        elif kind == layout.zeros and is_matrix and tensor.dtype is torch.int32:
            outline.has_zeros = bool((layout.unpack_zeros(tensor) != _SYMMETRIC_ZERO).any())
        elif kind == layout.column_groups and tensor.dim() == 1 and _is_index(tensor):
            outline.order = tensor.argsort(stable=True) if (tensor.diff() < 0).any() else None

    def _packings(self, parts: Parts) -> dict[str, Packing | None]:
        layers = {name.removesuffix(".weight"): shape[-1] for name, shape in parts.items()}
        return {
            layer: self._packing(layer, width) if layer in self._outlines else None
            for layer, width in layers.items()
        }

    def _packing(self, layer: str, width: int) -> Packing:
        config, layout, outline = self._config, self._layout, self._outlines[layer]
        for kind, is_needed in (
            (layout.codes, True),
            (layout.scales, True),
            (layout.zeros, layout.always_has_zeros or config.is_symmetric is False),
            (layout.column_groups, config.has_activation_order),
        ):
            if is_needed and kind not in outline.kinds:
                raise CheckpointError(f"{self._folder} lacks the tensor {layer}.{kind}")
        stated = {_columns(size, width) for size in config.group_sizes}
        sizes = [size for size in stated if ceil_div(width, size) == outline.groups]
        if len(sizes) > 1:
            sizes = [size for size in sizes if width % size == 0]
        if len(sizes) != 1:
            self._refuse(
                f"{layer}.{layout.scales} has {outline.groups} scales for each row of {width} "
                "weights, but config.json's group_size is "
                + " or ".join(map(str, config.group_sizes))
            )
        return Packing(sizes[0], outline.has_zeros, order=outline.order)

    def _fill(self, layer: str, saved: dict[str, Tensor], destination: Matrix) -> None:
        if len(destination.shape) != 2:
            self._refuse(f"{layer} is quantised, but is not a matrix")
        layout, (rows, width), packed = self._layout, destination.shape, destination.packed
        packing = self._packing(layer, width)
        self._check_tensors(layer, saved, rows, width, packing.group_size)

        def on_device(kind: str) -> Tensor:
            return saved[kind].to(destination.values.device)

        codes = layout.unpack_codes(on_device(layout.codes))[:rows, :width]
        scales = layout.unpack_scales(on_device(layout.scales))
        dtype = packed.scales.dtype if packed else destination.values.dtype
        if not (scales.to(dtype) * _LARGEST_CODE).isfinite().all():
            cause = f"too large for {dtype}" if scales.isfinite().all() else "NaN or infinite"
            self._refuse(f"a scale in {layer}.{layout.scales} is {cause}")
        zeros = layout.unpack_zeros(on_device(layout.zeros))[:rows] if packing.has_zeros else None
        # A symmetric scheme may fall back to zero points, but they are not then all off by one.
        if (
            self._config.is_symmetric
            and zeros is not None
            and zeros.unique().tolist() in ([7], [9])
        ):
            self._refuse(
                f"config.json says that the weights are symmetric, but {layer}.{layout.zeros} has "
                "zero points that are off by one; it mixes up the formats gptq and gptq_v2"
            )
        if packed:
            if destination.order is not None:
                codes = codes.index_select(1, destination.order)
            destination.fill_packed(
                pack_int4(codes.contiguous(), scales.to(dtype), zeros, group_size=packed.group_size)
            )
        else:
            _dequantise(codes, scales, zeros, packing, destination.values)

    def _check_tensors(
        self, layer: str, saved: dict[str, Tensor], rows: int, width: int, group_size: int
    ) -> None:
        layout = self._layout
        shapes = layout.shapes(rows, width, ceil_div(width, group_size))
        for kind, tensor in saved.items():
            if kind == layout.scales:
                wanted, suits = "floats", tensor.is_floating_point() and tensor.itemsize > 1
            elif kind in shapes:
                wanted, suits = str(torch.int32), tensor.dtype is torch.int32
            else:
                wanted, suits = "integers", _is_index(tensor)
            shape = shapes.get(kind, [2] if kind == layout.shape else [width])
            if not suits or list(tensor.shape) != shape:
                self._refuse(
                    f"{layer}.{kind} is {tensor.dtype} {list(tensor.shape)}, but config.json calls "
                    f"for {wanted} of shape {shape}"
                )
            if kind == layout.shape and tensor.tolist() != [rows, width]:
                self._refuse(
                    f"{layer}.{kind} is {tensor.tolist()}, but config.json has {[rows, width]}"
                )
            if kind == layout.column_groups and not torch.equal(
                tensor.long().sort().values, torch.arange(width) // group_size
            ):
                self._refuse(f"{layer}.{kind} must put {group_size} columns in each group")

    def _refuse(self, problem: str) -> NoReturn:
        raise CheckpointError(f"{self._folder}: {problem}")


def _columns(group_size: int, width: int) -> int:
    """All sizes that give a row one group are the same, and the kernels prefer whole blocks."""
    is_whole = group_size == WHOLE_ROW or group_size >= width
    return round_up(width, BLOCK_COLUMNS) if is_whole else group_size


def _is_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def _common(packings: list[Packing | None]) -> Packing | None:
    """The packing of one matrix that can hold all of these, if there is one."""
    first, has_zeros = packings[0], False
    for other in packings:
        if not (first and other) or other.group_size != first.group_size:
            return None
        if first.order is None or other.order is None:
            if first.order is not other.order:
                return None
        elif not torch.equal(first.order, other.order):
            return None
        has_zeros |= other.has_zeros
    return replace(first, has_zeros=has_zeros) if first else None


def _dequantise(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, packing: Packing, out: Tensor
) -> None:
    rows, width = codes.shape
    places = torch.arange(width) if packing.order is None else packing.order.argsort()
    groups, step = (places // packing.group_size).to(codes.device), ceil_div(_CHUNK, width)
    for start in range(0, rows, step):
        part = slice(start, start + step)
        zero = _SYMMETRIC_ZERO if zeros is None else zeros[part].index_select(1, groups)
        out[part] = (codes[part].float() - zero) * scales[part].index_select(1, groups)

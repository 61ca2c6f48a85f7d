"""Fills a model's tensors from a checkpoint, which must supply each of them and nothing else."""

from pathlib import Path

import torch
from torch import Tensor

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.checkpoint.files import read_tensors

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_VISION = ("vision_model.", "connector.")


class Weights:
    """Allocates the model's tensors, and maps the checkpoint's tensor names to them."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self.tensors: dict[str, Tensor] = {}
        self._aliases: dict[str, tuple[Tensor, list[str]]] = {}

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._device)

    def expect(self, name: str, destination: Tensor) -> Tensor:
        self.tensors[name] = destination
        return destination

    def alias(self, name: str, destination: Tensor, instead_of: list[str]) -> None:
        """Accepts the one tensor `name` in place of the tensors `instead_of`."""
        self._aliases[name] = destination, instead_of

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.expect(name, self.empty(*shape))

    def projection(
        self, outputs: dict[str, int], inputs: int, bias: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of several projections of one input, stacked for a single GEMM."""

        def stacked(kind: str, *shape: int) -> Tensor:
            whole = self.empty(sum(outputs.values()), *shape)
            for name, part in zip(outputs, whole.split(list(outputs.values())), strict=True):
                self.expect(f"{name}.{kind}", part)
            return whole

        return stacked("weight", inputs), stacked("bias") if bias else None

    def randomise(self, *, tied: bool) -> Tensor:
        """Instead of `load`, for benchmarks."""
        embedding = self.tensors[_EMBEDDING]
        head = embedding if tied else self.tensor(_HEAD, *embedding.shape)
        generator = torch.Generator(self._device).manual_seed(0)
        for name, tensor in self.tensors.items():
            tensor.normal_(1 if "norm" in name else 0, 0.02, generator=generator)
        return head

    def load(self, folder: Path, *, tied: bool, has_vision: bool = False) -> Tensor:
        """Returns the output projection, which may be the embedding itself."""
        missing = dict(self.tensors)
        embedding, head = missing[_EMBEDDING], None
        for saved_name, tensor in read_tensors(folder):
            name = saved_name.removeprefix("model.")
            if name.endswith("rotary_emb.inv_freq") or (has_vision and name.startswith(_VISION)):
                continue
            name = name.removeprefix("text_model.") if has_vision else name
            if name == _HEAD:
                destination = head = torch.empty_like(embedding)
            elif name in missing:
                destination = missing.pop(name)
            elif name in self._aliases and missing.keys() >= set(self._aliases[name][1]):
                destination, replaced = self._aliases[name]
                for part in replaced:
                    del missing[part]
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


def expect_experts(
    weights: Weights, family: str, layer: str, router: Tensor, gate_up: Tensor, down: Tensor
) -> None:
    """Registers a layer's experts under the family's own names, and under transformers 5's."""
    if family == "granitemoe":
        block = f"{layer}.block_sparse_moe"
        weights.expect(f"{block}.router.layer.weight", router)
        weights.alias(f"{block}.router.weight", router, [f"{block}.router.layer.weight"])
        firsts = {f"{block}.input_linear.weight": gate_up}
        seconds = {f"{block}.output_linear.weight": down}
    else:
        block = f"{layer}.mlp"
        weights.expect(f"{block}.gate.weight", router)
        firsts = {
            f"{block}.experts.{i}.{half}_proj.weight": rows
            for i, expert in enumerate(gate_up)
            for half, rows in zip(("gate", "up"), expert.chunk(2), strict=True)
        }
        seconds = {f"{block}.experts.{i}.down_proj.weight": rows for i, rows in enumerate(down)}
    for name, whole, parts in (("gate_up_proj", gate_up, firsts), ("down_proj", down, seconds)):
        for part, destination in parts.items():
            weights.expect(part, destination)
        weights.alias(f"{block}.experts.{name}", whole, list(parts))

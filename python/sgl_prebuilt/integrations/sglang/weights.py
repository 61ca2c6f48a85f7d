"""Gives the engine's layers the tensors of SGLang's modules."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.inference.checkpoint.config import ModelConfig, MoeConfig
from sgl_prebuilt.inference.checkpoint.experts import ExpertWeights
from sgl_prebuilt.inference.checkpoint.matrix import Matrix, gates_first
from sgl_prebuilt.integrations.sglang.formats import Stored, Viewed, stored_in

#: SGLang's module for stacked projections, by the first of them.
_STACKS = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj"}


class BorrowedWeights:
    """Until `is_loaded`, it only checks that each tensor can be had, and changes nothing."""

    def __init__(self, body: torch.nn.Module, dtype: torch.dtype) -> None:
        self._body, self._dtype = body, dtype
        self.is_loaded = False
        #: By the module's name, and the prefix of the matrix's parameters in it.
        self._stored: dict[tuple[str, str], Stored] = {}
        self._tensors: set[str] = set()

    @property
    def formats(self) -> set[str]:
        plain = str(self._dtype).removeprefix("torch.")
        return {stored.format for stored in self._stored.values() if stored.format} or {plain}

    @property
    def is_quantised(self) -> bool:
        return any(stored.format for stored in self._stored.values())

    @property
    def has_four_bits(self) -> bool:
        return not all(isinstance(stored, Viewed) for stored in self._stored.values())

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """With a `dtype` it is a copy, which only quantised models ask for."""
        tensor = self._body.get_parameter(name).data
        if tensor.shape != shape or (dtype is None and tensor.dtype is not self._dtype):
            raise UnsupportedError(f"SGLang has {name} as {tensor.dtype} {list(tensor.shape)}")
        self._tensors.add(name)
        return tensor.to(dtype)

    def projection(
        self, outputs: dict[str, int], inputs: int, bias: bool
    ) -> tuple[Matrix, Tensor | None]:
        parent, _, first = next(iter(outputs)).rpartition(".")
        name, rows = f"{parent}.{_STACKS.get(first, first)}", sum(outputs.values())
        if (self._body.get_submodule(name).bias is not None) != bias:
            raise UnsupportedError(f"SGLang and the config disagree on whether {name} has a bias")
        matrix = self._matrix(name, "", (rows, inputs))
        return matrix, self.tensor(f"{name}.bias", rows) if bias else None

    def experts(self, config: ModelConfig, moe: MoeConfig, layer: str) -> ExpertWeights:
        block = f"{layer}.{'block_sparse_moe' if config.family == 'granitemoe' else 'mlp'}"
        name, hidden, width = f"{block}.experts", config.hidden, moe.intermediate
        gate_up = self._matrix(name, "w13_", (moe.experts, 2 * width, hidden))
        down = self._matrix(name, "w2_", (moe.experts, hidden, width))
        is_gpt_oss = config.family == "gpt_oss"
        if is_gpt_oss != (self._stored[name, "w2_"].format == "MXFP4"):
            raise UnsupportedError(
                "gpt-oss needs experts in MXFP4, and no other model may have them"
            )
        router = f"{block}.{'router' if is_gpt_oss else 'gate'}"
        scorer = self.tensor(f"{router}.weight", moe.experts, hidden)
        if not is_gpt_oss:
            return ExpertWeights(scorer, None, gate_up, down, None, None)
        module: Any = self._body.get_submodule(name)
        return ExpertWeights(
            *(scorer, self.tensor(f"{router}.bias", moe.experts, dtype=torch.float32)),
            *(gate_up, down),
            gates_first(module.w13_weight_bias.data[:, : 2 * width], 1).to(self._dtype),
            module.w2_weight_bias.data[:, :hidden].to(self._dtype).contiguous(),
        )

    def check_all_taken(self) -> None:
        """A parameter that no layer asked for stands for work that ours would leave out."""
        modules = {module for module, _ in self._stored}
        for name, _ in self._body.named_parameters():
            module = name.rpartition(".")[0]
            is_theirs = module == "embed_tokens" or module.endswith(".self_attn.attn")
            if not (is_theirs or module in modules or name in self._tensors):
                raise UnsupportedError(f"the parameter {name} has no place in our layers")

    def intercept_processing(self) -> None:
        """Comes between the loading of each module and SGLang's preparing it for its kernels."""
        matrices: dict[torch.nn.Module, list[Stored]] = {}
        for stored in self._stored.values():
            matrices.setdefault(stored.module, []).append(stored)

        def process(theirs: Any, module: torch.nn.Module) -> None:
            own = matrices.get(module, [])
            viewed = [stored for stored in own if isinstance(stored, Viewed)]
            if len(viewed) == len(own):
                for stored in () if self.is_loaded else viewed:
                    stored.note_order()
                theirs(module)

        methods: dict[int, Any] = {
            id(module.quant_method): module.quant_method for module in matrices
        }
        for method in methods.values():
            method.process_weights_after_loading = partial(
                process, method.process_weights_after_loading
            )

    def _matrix(self, name: str, prefix: str, shape: tuple[int, ...]) -> Matrix:
        try:
            if self.is_loaded:
                return self._stored[name, prefix].take()
            module = self._body.get_submodule(name)
            self._stored[name, prefix] = stored_in(module, prefix, shape, self._dtype)
        except UnsupportedError as error:
            raise UnsupportedError(f"{name} {error}") from None
        return Matrix(torch.empty(shape, device="meta"))

"""The names under which checkpoints keep a layer's router and experts."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.checkpoint.config import ModelConfig, MoeConfig
from sgl_prebuilt.inference.checkpoint.fp8_sources import Parts
from sgl_prebuilt.inference.checkpoint.matrix import Matrix
from sgl_prebuilt.inference.checkpoint.mxfp4_sources import GROUP_SIZE
from sgl_prebuilt.inference.checkpoint.quantization import Mxfp4Config

if TYPE_CHECKING:
    from sgl_prebuilt.inference.checkpoint.weights import Weights


class ExpertWeights(NamedTuple):
    """Gate rows come before up rows. Either both matrices have four bits, or neither has."""

    router: Tensor
    router_bias: Tensor | None
    gate_up: Matrix
    down: Matrix
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


def check_expert_format(config: ModelConfig) -> None:
    """Only the op for experts of four bits has gpt-oss's biases and activation."""
    is_mxfp4 = isinstance(config.quantization, Mxfp4Config)
    if is_mxfp4 and config.family != "gpt_oss":
        raise CheckpointError(
            f'quant_method "mxfp4" is supported only for gpt_oss, and this is {config.family}'
        )
    if config.family == "gpt_oss" and not is_mxfp4:
        found = (
            f"states {config.quantization.name}"
            if config.quantization
            else "states no quant_method"
        )
        raise CheckpointError(
            f"gpt_oss is supported only with MXFP4 experts, as it is published; config.json {found}"
        )
    if (
        is_mxfp4
        and config.moe
        and any(width % GROUP_SIZE for width in (config.hidden, config.moe.intermediate))
    ):
        raise CheckpointError(
            f"MXFP4 needs a hidden_size and an intermediate_size that are multiples of {GROUP_SIZE}"
        )


def expect_experts(
    weights: "Weights", config: ModelConfig, moe: MoeConfig, layer: str
) -> ExpertWeights:
    """A checkpoint may have a tensor for each expert, or one stack of them: under transformers 5's
    name, or under Granite's own."""
    if config.family == "gpt_oss":
        return _gpt_oss_experts(weights, config.hidden, moe, f"{layer}.mlp")
    granite, hidden, width = config.family == "granitemoe", config.hidden, moe.intermediate
    block = f"{layer}.{'block_sparse_moe' if granite else 'mlp'}"
    name = f"{block}.{'router.layer' if granite else 'gate'}.weight"
    router = weights.tensor(name, moe.experts, hidden)
    if granite:
        weights.alias(f"{block}.router.weight", Matrix(router), [name])
    experts = range(moe.experts)

    def parts_of(kinds: list[str], rows: int, columns: int) -> Parts:
        names = (f"{block}.experts.{i}.{kind}_proj.weight" for i in experts for kind in kinds)
        return dict.fromkeys(names, (rows, columns))

    def stack(kinds: list[str], granite_kind: str, parts: Parts, partner: Parts) -> Matrix:
        rows, columns = next(iter(parts.values()))
        shape = moe.experts, len(kinds) * rows, columns
        stacks: Parts = {f"{block}.experts.{'_'.join(kinds)}_proj": shape}
        if granite:
            stacks[f"{block}.{granite_kind}_linear.weight"] = shape
        whole = weights.matrix(shape, parts, stacks, partner)
        views = [view for i in experts for view in whole.expert(i).split([rows] * len(kinds))]
        weights.matrices.update(zip(parts, views, strict=True))
        for alias in stacks:
            weights.alias(alias, whole, list(parts))
        return whole

    first, second = parts_of(["gate", "up"], width, hidden), parts_of(["down"], hidden, width)
    gate_up = stack(["gate", "up"], "input", first, second)
    down = stack(["down"], "output", second, first)
    return ExpertWeights(router, None, gate_up, down, None, None)


def _gpt_oss_experts(weights: "Weights", hidden: int, moe: MoeConfig, block: str) -> ExpertWeights:
    router = weights.tensor(f"{block}.router.weight", moe.experts, hidden)
    router_bias = weights.tensor(f"{block}.router.bias", moe.experts, dtype=torch.float32)
    first, second = f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj"
    shapes = {
        first: (moe.experts, 2 * moe.intermediate, hidden),
        second: (moe.experts, hidden, moe.intermediate),
    }

    def stack(name: str, partner: str) -> tuple[Matrix, Tensor]:
        matrix = weights.matrix(
            shapes[name], {name: shapes[name]}, None, {partner: shapes[partner]}
        )
        bias = weights.tensor(f"{name}_bias", *shapes[name][:2])
        for key, destination in ((name, matrix), (f"{name}_bias", Matrix(bias))):
            weights.matrices[key] = replace(destination, is_saved_interleaved=name == first)
        return matrix, bias

    (gate_up, gate_up_bias), (down, down_bias) = stack(first, second), stack(second, first)
    return ExpertWeights(router, router_bias, gate_up, down, gate_up_bias, down_bias)

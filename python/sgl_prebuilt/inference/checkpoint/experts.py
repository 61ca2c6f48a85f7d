"""The names under which checkpoints keep a layer's router and experts."""

from torch import Tensor

from sgl_prebuilt.inference.checkpoint.config import ModelConfig, MoeConfig
from sgl_prebuilt.inference.checkpoint.matrix import Matrix
from sgl_prebuilt.inference.checkpoint.weights import Weights


def expect_experts(
    weights: Weights, config: ModelConfig, moe: MoeConfig, layer: str
) -> tuple[Tensor, Matrix, Matrix]:
    """The router, and the experts' two matrices: under the family's names, or transformers 5's."""
    granite, hidden, width = config.family == "granitemoe", config.hidden, moe.intermediate
    block = f"{layer}.{'block_sparse_moe' if granite else 'mlp'}"
    name = f"{block}.{'router.layer' if granite else 'gate'}.weight"
    router = weights.tensor(name, moe.experts, hidden)
    if granite:
        weights.alias(f"{block}.router.weight", Matrix(router), [name])

    def stack(kinds: list[str], granite_kind: str, rows: int, columns: int) -> Matrix:
        shape = moe.experts, len(kinds) * rows, columns
        alias = f"{block}.experts.{'_'.join(kinds)}_proj"
        if granite:
            names = [f"{block}.{granite_kind}_linear.weight"]
            whole = weights.matrix(shape, {names[0]: shape}, {alias: shape})
            parts = [whole]
        else:
            experts = range(moe.experts)
            names = [f"{block}.experts.{i}.{kind}_proj.weight" for i in experts for kind in kinds]
            whole = weights.matrix(shape, dict.fromkeys(names, (rows, columns)), {alias: shape})
            parts = [part for i in experts for part in whole.expert(i).split([rows] * len(kinds))]
        weights.matrices.update(zip(names, parts, strict=True))
        weights.alias(alias, whole, names)
        return whole

    gate_up = stack(["gate", "up"], "input", width, hidden)
    return router, gate_up, stack(["down"], "output", hidden, width)

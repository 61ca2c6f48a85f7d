"""diffusers' Sana with fused kernels, in a CUDA graph."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor, nn

from sgl_prebuilt._shared.extras import require_extra
from sgl_prebuilt.graphs.breakable import BreakableGraph
from sgl_prebuilt.integrations.sana.fusions import Fusions
from sgl_prebuilt.integrations.sana.guard import BitExactGuard

_MARK = "_sgl_prebuilt_patch"


def patch_sana(transformer: nn.Module, *, graph: bool = True) -> None:
    """Fuses a SanaTransformer2DModel's pointwise work, and with `graph` runs it as a CUDA graph.

    Its results stay bit-identical, and its weights and state_dict are left alone.

    The fusions and each whole block are checked against diffusers' own code, so the first step at a
    size runs everything more than once, and the second captures. At a mismatch there is a warning,
    and diffusers' code runs, as it does where gradients are needed. Graphs are kept for 8 sizes,
    with the hooks, attention processors and LoRA scales that they were captured with.
    """
    require_extra("diffusion", "diffusers")
    import diffusers

    model: Any = transformer
    if not isinstance(transformer, diffusers.SanaTransformer2DModel):
        kind = type(transformer).__name__
        raise TypeError(f"expected a SanaTransformer2DModel (pipeline.transformer), got {kind}")
    unpatch_sana(model)
    if any("forward" in vars(m) for m in (*model.transformer_blocks, model.norm_out)):
        raise ValueError("something else has replaced the forward of this model's blocks")

    fusions = Fusions()
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    # These reimplement diffusers' code, which may change, so they are guarded too.
    block = BitExactGuard(_named(partial(_block, fusions), "Sana's patched block"), _unpatched)
    norm = BitExactGuard(_named(partial(_final_norm, fusions), "Sana's patched norm"), _unpatched)
    for module in model.transformer_blocks:
        forwards[module] = partial(block, module)
    forwards[model.norm_out] = partial(norm, model.norm_out)
    if graph:
        forwards[model] = _Graphed(model, model.forward)
    vars(model)[_MARK] = [(m, vars(m).get("forward"), new) for m, new in forwards.items()]
    for module, forward in forwards.items():
        module.forward = forward


def unpatch_sana(transformer: nn.Module) -> None:
    """Undoes patch_sana, and frees its graphs. Does nothing to a model that is not patched."""
    patched = vars(transformer).get(_MARK, [])
    if any(vars(module).get("forward") is not ours for module, _, ours in patched):
        raise ValueError("something else has wrapped this model's forward since; undo that first")
    for module, before, _ in patched:
        del module.forward
        if before is not None:
            module.forward = before
    vars(transformer).pop(_MARK, None)


def _unpatched(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _block(
    fusions: Fusions,
    block: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    encoder_hidden_states: Tensor | None = None,
    encoder_attention_mask: Tensor | None = None,
    timestep: Any = None,
    height: Any = None,
    width: Any = None,
) -> Tensor:
    x, ff = hidden_states, block.ff
    modulation = block.scale_shift_table + timestep.reshape(len(x), 6, -1)
    shift, scale, gate, ff_shift, ff_scale, ff_gate = modulation.chunk(6, 1)

    attended = block.attn1(fusions.modulate(block.norm1, x, scale, shift).to(x.dtype))
    x = fusions.residual(x, gate, attended)
    if block.attn2 is not None:
        x = block.attn2(x, encoder_hidden_states, encoder_attention_mask) + x

    image = fusions.modulate(block.norm2, x, ff_scale, ff_shift).unflatten(1, (height, width))
    image = fusions.convolve_silu(ff.conv_inverted, image.permute(0, 3, 1, 2))
    image = ff.conv_point(fusions.convolve_glu(ff.conv_depth, image))
    return fusions.residual(x, ff_gate, image.flatten(2).transpose(1, 2))


def _final_norm(fusions: Fusions, module: Any, x: Tensor, time: Tensor, table: Tensor) -> Tensor:
    shift, scale = (table + time[:, None]).chunk(2, 1)
    return fusions.modulate(module.norm, x, scale, shift)


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    function.__name__ = name
    return function


class _Graphed:
    """A model's forward in CUDA graphs, which are dropped when its weights or modules move."""

    def __init__(self, model: nn.Module, eager: Callable[..., Any]) -> None:
        update_wrapper(self, eager, updated=())
        self._model, self._eager = model, eager
        self._graphs = BreakableGraph(eager, max_graphs=8, read_only=True)
        self._modules: list[nn.Module] = []
        self._known: list[int] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._modules or _addresses(self._modules) != self._known:
            self._graphs.reset()
            self._modules = list(self._model.modules())
            self._known = _addresses(self._modules)
        return self._graphs(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Graphed":
        return _Graphed(deepcopy(self._model, memo), deepcopy(self._eager, memo))


def _addresses(modules: list[nn.Module]) -> list[int]:
    """Changes when weights move or modules are swapped, either of which a graph would not see."""
    weights = (w for module in modules for w in module._parameters.values() if w is not None)
    children = (child for module in modules for child in module._modules.values())
    return [*map(Tensor.data_ptr, weights), *map(id, children)]

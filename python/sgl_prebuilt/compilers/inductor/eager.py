"""Runs a missed graph with torch's own kernels, on a machine that could not compile it."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.compilers.inductor.state import during, state


class RunEagerly(BaseException):
    """No Exception, so that it passes the handlers between a miss and the wrappers below."""


def is_bare(for_cpu: bool = False) -> bool:
    """Triton's launchers take a C compiler, and kernels for the CPU take one for C++."""
    return broker.context.serving and not broker.context.has_compiler("CXX" if for_cpu else "CC")


def copy_of(module: Any) -> Any:
    """Inductor's passes rewrite a graph, and what they leave may no longer run by itself."""
    return torch.fx.GraphModule(module, copy.deepcopy(module.graph))


def or_eagerly(compile: Callable[[], Any], graph: Any) -> Any:
    """`graph` is Dynamo's. Torch's autograd gives it a backward pass."""
    if state.in_function:
        return compile()
    try:
        with during(in_function=True):
            return compile()
    except RunEagerly:
        return graph


def _compile_function(original: Callable[..., Any], module: Any, *args: Any, **kw: Any) -> Any:
    def run(*inputs: Any) -> Any:
        return module(*inputs)

    vars(run)["serialize"] = None  # which `standalone_compile` looks for
    return or_eagerly(lambda: original(module, *args, **kw), run)


def _compile_graph(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For the backward pass of a graph that was served, and for a backend of the program's own."""
    try:
        return original(*args, **kwargs)
    except RunEagerly as signal:
        if state.in_function and not kwargs.get("is_backward"):
            raise
        from torch._functorch._aot_autograd.utils import make_boxed_func
        from torch._inductor.fx_passes.post_grad import view_to_reshape

        view_to_reshape(module := signal.args[0])  # since eager results may have other strides
        module.recompile()
        return make_boxed_func(module.forward)


_COMPILER = "torch._inductor.compile_fx"
PATCHES = [
    Patch(_COMPILER, "compile_fx", around(_compile_function), when=lambda: broker.context.serving),
    Patch(
        _COMPILER, "_compile_fx_inner", around(_compile_graph), when=lambda: broker.context.serving
    ),
]

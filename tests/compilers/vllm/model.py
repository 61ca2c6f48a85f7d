"""A small model of vLLM's own layers, which vLLM's own backend compiles for the fake GPU."""

import os

from support import inductor_on_cpu

# isort: split
import torch
import vllm.platforms
from vllm.platforms.interface import UnspecifiedPlatform


class OnTheCpu(UnspecifiedPlatform):
    device_type, device_name, dispatch_key = "cpu", "cpu", "CPU"


vllm.platforms._current_platform = OnTheCpu()

from vllm.compilation.decorators import support_torch_compile  # noqa: E402
from vllm.compilation.passes.utility import fix_functionalization  # noqa: E402
from vllm.config import (  # noqa: E402
    CompilationConfig,
    ModelConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.layers.activation import SiluAndMul  # noqa: E402
from vllm.model_executor.layers.layernorm import RMSNorm  # noqa: E402

# This pass looks for vLLM's CUDA ops, which the fake driver cannot load.
fix_functionalization.FixFunctionalizationPass.__call__ = lambda self, graph: None
SHIFT = 1.0


@torch.library.custom_op("own::attend", mutates_args=["out"])
def attend(x: torch.Tensor, out: torch.Tensor) -> None:
    pass


def shifted(x):
    return x + SHIFT  # PLANTED_REMARK


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.activation, self.scale = RMSNorm(64), SiluAndMul(), 0.5
        self.weight = torch.nn.Parameter(torch.ones(64, 128))

    def forward(self, x):
        out = torch.empty_like(x)
        torch.ops.own.attend(self.norm(x), out)
        return shifted(self.activation(out @ self.weight)) * self.scale


@support_torch_compile
class Model(torch.nn.Module):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.config = vllm_config.model_config.hf_config
        self.layers = torch.nn.ModuleList(Layer() for _ in range(self.config.num_hidden_layers))

    def forward(self, x: torch.Tensor):
        for layer in self.layers:
            x = layer(x)
        return x


def start(change=lambda model: None, **options):
    """Returns the cubins that it launched."""
    folder = os.path.dirname(__file__)  # noqa: PTH120
    compilation = CompilationConfig(
        mode=3, backend="inductor", splitting_ops=["own::attend"], compile_sizes=[], **options
    )
    about = ModelConfig(folder, skip_tokenizer_init=True)
    # Higher levels have passes that vLLM imports only on a GPU.
    config = VllmConfig(about, compilation_config=compilation, optimization_level=0)
    with set_current_vllm_config(config), torch.inference_mode():
        model = Model(vllm_config=config)
        change(model)
        with set_forward_context(None, config):
            model(torch.ones(512, 64))
            inductor_on_cpu.events["launches"].clear()  # those of tuning
            model(torch.ones(7, 64))
    return [launch["cubin"] for launch in inductor_on_cpu.events["launches"]]

"""A small model of vLLM's own layers, which vLLM's own backend compiles for the fake GPU."""

import os
import tempfile

from support import inductor_on_cpu

# isort: split
import torch
import vllm.platforms
from vllm.platforms.interface import UnspecifiedPlatform


class OnTheCpu(UnspecifiedPlatform):
    device_type, device_name, dispatch_key = "cpu", "cpu", "CPU"
    dist_backend = "gloo"

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    @classmethod
    def opaque_attention_op(cls):
        return True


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


def real(config):
    """The one that config.json names. With no metadata, its attention does nothing."""
    from vllm import distributed
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
    from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.model_executor.model_loader.utils import initialize_model

    store = f"file://{tempfile.mkdtemp()}/store"
    distributed.init_distributed_environment(1, 0, store, 0, "gloo")
    distributed.initialize_model_parallel()
    # The experts run inside one custom op, which is no part of a graph.
    method.select_unquantized_moe_backend = lambda *_, **__: (UnquantizedMoeBackend.OOT, None)
    MoERunner._forward_impl = lambda self, hidden, *_, **__: hidden.clone()
    model = initialize_model(config)
    return model, lambda rows: (torch.zeros(rows, dtype=torch.int32), torch.arange(rows))


def small(config):
    return Model(vllm_config=config), lambda rows: (torch.ones(rows, 64),)


def start(change=lambda model: None, make=small):
    """Returns the cubins that it launched."""
    splits = ["own::attend", *CompilationConfig._attention_ops, "vllm::unified_kv_cache_update"]
    folder = os.path.dirname(__file__)  # noqa: PTH120
    compilation = CompilationConfig(
        mode=3, backend="inductor", splitting_ops=splits, compile_sizes=[]
    )
    about = ModelConfig(folder, skip_tokenizer_init=True, dtype="float32")
    # Higher levels have passes that vLLM imports only on a GPU.
    config = VllmConfig(about, compilation_config=compilation, optimization_level=0)
    with set_current_vllm_config(config), torch.inference_mode():
        model, inputs = make(config)
        change(model)
        with set_forward_context(None, config):
            model(*inputs(512))
            inductor_on_cpu.events["launches"].clear()  # those of tuning
            model(*inputs(7))
    return [launch["cubin"] for launch in inductor_on_cpu.events["launches"]]

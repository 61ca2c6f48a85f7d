"""The real vLLM's compiling and saving, with kernels for sm_90 that are launched on a fake GPU."""

import json
import os
from pathlib import Path

import pytest

from support import commands
from support.isolation import build_fake_libcuda
from support.programs import Program, hits, needs

pytestmark = [needs("vllm"), pytest.mark.timeout(900)]
CONFIG = {
    **{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "float32"},
    **{"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 100},
    **{"num_key_value_heads": 2, "intermediate_size": 128},
}
SOURCE = """
import torch
import model

def go(*args, **options):
    from torch._dynamo.utils import counters
    cubins = model.start(*args, **options)
    result(repr(cubins).encode(), len(cubins))
    print("traced", bool(counters["stats"]["calls_captured"] or counters["aot_autograd"]["total"]))

def scale(built):
    built.layers[2].scale = 0.25

def hook(built):
    built.layers[1].register_forward_hook(lambda layer, inputs, output: output * 3)
"""
#: Each gives the model other code, and leaves vLLM's own key as it is.
CHANGES = {
    "a field": {"steps": ["go(scale)"], "cause": "Layer.scale differs"},
    "a hook": {"steps": ["go(hook)"], "cause": "Layer._forward_hooks differs"},
    "a global": {"steps": ["model.SHIFT=2.0", "go()"], "cause": "model.SHIFT differs"},
    "a function": {"steps": ["model.shifted=torch.sin", "go()"], "cause": "model.shifted differs"},
    "a method": {
        "steps": ["model.SiluAndMul.forward=lambda self,x:x[...,:64]", "go()"],
        "cause": "activation.SiluAndMul differs",
    },
    "the source": {
        "steps": ["go()"],
        "edit": ("model.py", "x + SHIFT", "x - SHIFT"),
        "cause": "the source of model differs",
    },
}


MOE = {
    **{"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"},
    **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


def program_for(config, is_bundled, tmp_path_factory):
    driver = build_fake_libcuda(tmp_path_factory.mktemp("driver"), "triton_libcuda.cpp")
    env = {"LIBCUDA": driver, "TRITON_LIBCUDA_PATH": driver.parent, "HF_HUB_OFFLINE": "1"}
    env |= {"TRITON_DISABLE_LINE_INFO": "1", "VLLM_NO_USAGE_STATS": "1"}
    env |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "VLLM_USE_MEGA_AOT_ARTIFACT": is_bundled}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
    files = {"model.py": Path(__file__).with_name("model.py").read_text()}
    files["config.json"] = json.dumps(config)
    return Program(tmp_path_factory.mktemp("vllm"), SOURCE, files, env)


@pytest.fixture(scope="module", params=["0", "1"], ids=["separate", "bundled"])
def program(request, tmp_path_factory):
    program = program_for(CONFIG, request.param, tmp_path_factory)
    program.unrecorded = program.warm_up("go()")
    # A program can name its cache itself, after any variable that `record` has set.
    own_cache = "os.environ['VLLM_CACHE_ROOT']=os.path.expanduser('~/.cache/vllm')"
    program.recorded = program.record(own_cache, "go()")
    program.build()
    return program


def test_it_is_served_untraced_in_another_home_and_with_another_path_of_the_model(program):
    assert "sgl-prebuilt:" not in program.recorded.stderr
    assert "at each start" not in program.recorded.stderr
    served = program.serve("go()")
    assert served.results == program.recorded.results == program.unrecorded.results
    assert "traced True" in program.recorded.stdout and "traced False" in served.stdout
    assert hits(served, "vllm") == 2  # the function, and the facts about its class
    report = json.loads(served.stdout.splitlines()[-1])
    assert (report["tools"], report["timings"]) == ([], 0)


@pytest.mark.parametrize(("config", "is_bundled"), [({}, "0"), (MOE, "1")], ids=["llama", "moe"])
def test_vllms_own_models_are_served_with_no_more_work_than_a_warm_start(
    config, is_bundled, tmp_path_factory
):
    program = program_for(CONFIG | config, is_bundled, tmp_path_factory)
    recorded = program.record("go(make=model.real)")
    assert "sgl-prebuilt:" not in recorded.stderr
    program.build()
    served = program.serve("go(make=model.real)")
    assert "sgl-prebuilt:" not in served.stderr
    assert served.results == recorded.results
    assert {row["reason"] for row in served.summary["counts"]} == {"exact"}
    # Later releases run a Llama through transformers, and then trace it at each start.
    is_native = not any("Transformers" in found.name for found in program.artifacts("vllm"))
    assert ("traced False" in served.stdout) == is_native


def test_after_a_harmless_change_it_is_traced_and_its_graphs_are_served(program):
    served = program.serve("go()", edit=("model.py", "PLANTED_REMARK", "another remark"))
    assert served.results == program.recorded.results and "traced True" in served.stdout
    assert "vLLM traces Model again" in served.stderr and hits(served, "inductor")
    assert {row["reason"] for row in served.summary["counts"]} == {"exact"}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_any_other_change_gets_the_compilers_own_code(program, change):
    alone = program.alone(*change["steps"], edit=change.get("edit"))
    assert alone.results != program.recorded.results  # or the case could not fail
    compilers = {"PATH": os.environ["PATH"]}
    served = program.serve(*change["steps"], flags=[], edit=change.get("edit"), env=compilers)
    assert served.results == alone.results and change["cause"] in served.stderr


def test_with_no_compiler_a_changed_model_runs_eagerly(program):
    served = program.serve("go(scale)", flags=[])
    assert "running it eagerly" in served.stderr and len(served.results) == 1
    assert json.loads(served.stdout.splitlines()[-1])["tools"] == []


def test_it_runs_eagerly_with_a_wheel_that_has_nothing_of_vllms(tmp_path_factory):
    program = program_for(CONFIG, "0", tmp_path_factory)
    program.record("torch.compile(lambda x: x + 1)(torch.ones(2))")
    program.build()
    served = program.serve("go()", flags=[])
    assert "running it eagerly" in served.stderr and len(served.results) == 1


def test_the_variable_alone_serves_it_to_another_script(program):
    env = {"SGLPREBUILT": "strict", "PYTHONPATH": f"{program.pack.parent}:{commands.TESTS}"}
    served = program.alone("go()", edit=("app.py", "def hook", "def unused"), env=env)
    assert served.results == program.recorded.results and "traced False" in served.stdout


def test_a_bare_machine_seems_to_have_the_recorded_compilers(program):
    asked = "import shutil;result(*(bool(shutil.which(n)) for n in ('nvcc','ninja')))"
    assert program.serve(asked).results == program.alone(asked).results

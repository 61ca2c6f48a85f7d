"""Checkpoints of four bits, against transformers in fp32 on their dequantised weights."""

import json
from functools import partial

import pytest
import safetensors.torch
import torch

import sgl_prebuilt as sp
from sgl_prebuilt.inference.checkpoint.config import read_config
from sgl_prebuilt.inference.execution.loading import weight_bytes
from support.checkpoints import edit_json, greedy, random_prompts
from support.fp8_checkpoints import by_compressed_tensors, rewrite
from support.int4_checkpoints import EXPERTS, quantise, save_plain, settings_of

#: The RMS error of the prompts' log-probabilities.
BOUND = {"cpu": 1e-4, "cuda": 0.05}

LLAMA, BIASED, MOE = ("llama", {}), ("qwen2", {}), ("qwen3_moe", EXPERTS)
GELU = "llama", {"hidden_act": "gelu", "mlp_bias": True}
by_the_tool = partial(by_compressed_tensors, group_size=32)
CASES = {
    "awq": (BIASED, partial(quantise, form="awq")),
    "awq, experts": (MOE, partial(quantise, form="awq", group_size=32)),
    "gptq": (LLAMA, partial(quantise, form="gptq", group_size=128)),
    "gptq, symmetric experts": (MOE, partial(quantise, form="gptq", symmetric=True)),
    "gptq, ordered": (BIASED, partial(quantise, form="gptq", group_size=128, ordered=True)),
    "gptq v2, ordered, GELU": (GELU, partial(quantise, form="gptq_v2", ordered=True)),
    "gptq v2, whole rows": (LLAMA, partial(quantise, form="gptq_v2", group_size=-1)),
    "W4A16": (LLAMA, partial(by_the_tool, preset="W4A16", actorder="weight")),
    "W4A16_ASYM": (LLAMA, partial(by_the_tool, preset="W4A16_ASYM")),
    "W4A16, channels": (
        LLAMA,
        partial(by_compressed_tensors, preset="W4A16", strategy="channel", group_size=None),
    ),
    "W4A16, ordered": (LLAMA, partial(quantise, form="compressed-tensors", ordered=True)),
}
FAULTS = {
    ("scales", "weight_scale"): lambda scales: scales * 2,
    ("qzeros", "weight_zero_point"): lambda zeros: zeros ^ 0x11111111,
    ("g_idx", "weight_g_idx"): lambda groups: groups.flip(0),
}


def load(folder, device="cpu", **options):
    return sp.Engine(folder, device=device, max_total_tokens=512, **options)


def error(engine, oracle, lengths=(12, 150)):
    """The larger of the errors of a short step and a long one, which have different kernels."""
    torch.manual_seed(1)
    errors = []
    for prompt in random_prompts(*lengths):
        result = engine.generate(
            input_ids=prompt, sampling_params=greedy(1), return_logprob=True, logprob_start_len=0
        )
        found = torch.tensor([e[0] for e in result["meta_info"]["input_token_logprobs"][1:]])
        with torch.no_grad():
            logprobs = oracle(torch.tensor([prompt])).logits[0].log_softmax(-1)
        errors.append(float((found - logprobs[range(len(found)), prompt[1:]]).square().mean()))
    return max(errors) ** 0.5


def matrices(engine):
    layer = engine._core._runner._model.layers[1]
    mlp = [getattr(part, "weight", part) for part in (layer.mlp.gate_up, layer.mlp.down)]
    return [layer.attention.qkv.weight, layer.attention.output.weight, *mlp]


def are_packed(engine):
    return [matrix.packed is not None for matrix in matrices(engine)]


@pytest.mark.parametrize("case", CASES)
def test_each_form_matches_and_a_wrong_scale_zero_point_or_order_does_not(case, device, tmp_path):
    (family, settings), write = CASES[case]
    oracle = write(save_plain(tmp_path, family, **settings))
    engine = load(tmp_path, device)
    assert all(are_packed(engine))
    assert error(engine, oracle) < BOUND[device]

    path = tmp_path / "model.safetensors"
    right = {name: t.clone() for name, t in safetensors.torch.load_file(path).items()}
    has_zeros, order = matrices(engine)[0].packed.zeros is not None, matrices(engine)[0].order
    assert has_zeros != ("symmetric" in case or case in ("W4A16", "W4A16, channels"))
    assert (order is not None) == ("ordered" in case)
    for (kinds, spoil), applies in zip(
        FAULTS.items(), (True, has_zeros, order is not None), strict=True
    ):
        if applies:
            names = [n for n in right if "layers.0." in n and n.endswith(kinds)]
            wrong = {name: spoil(right[name]) for name in names}
            safetensors.torch.save_file(right | wrong, path)
            assert error(load(tmp_path, device), oracle, [40]) > BOUND["cuda"], kinds


@pytest.mark.parametrize(
    ("model", "scheme", "layers", "packed"),
    [
        (LLAMA, {}, {"k_proj": None, "down_proj": None}, [False, True, True, False]),
        (LLAMA, {"ordered": True}, {"up_proj": {"seed": 1}}, [True, True, False, True]),
        (
            LLAMA,
            {},
            {
                "v_proj": {"group_size": 32},
                "o_proj": {"group_size": 32},
                "up_proj": {"symmetric": True},
            },
            [False, True, True, True],
        ),
        (MOE, {}, {"experts.2.down_proj": None}, [True, True, False, False]),
    ],
)
def test_stacks_whose_parts_differ(model, scheme, layers, packed, device, tmp_path, caplog):
    oracle = quantise(save_plain(tmp_path, model[0], **model[1]), "gptq", layers=layers, **scheme)
    dynamic = {"+:.*[vo]_proj": {"group_size": 32}, "+:.*up": {"sym": True}, "-:.*k_proj": {}}
    settings = settings_of("gptq", **scheme) | {"dynamic": dynamic}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    engine = load(tmp_path, device)
    assert are_packed(engine) == packed
    assert caplog.text.count("will be dequantised") == 1
    assert error(engine, oracle) < BOUND[device]


def test_a_quantised_head_embedding_and_router(device, tmp_path):
    layers = {"lm_head": {"ordered": True}, "embed_tokens": {}, "mlp.gate": {}}
    folder = save_plain(
        tmp_path, "qwen3_moe", **EXPERTS | {"num_experts": 8, "num_experts_per_tok": 8}
    )
    oracle = quantise(folder, "compressed-tensors", layers=layers)
    assert error(load(folder, device), oracle) < BOUND[device]


def test_an_early_autogptq_checkpoint_with_each_kind_of_tensor_in_its_own_shard(tmp_path):
    oracle = quantise(save_plain(tmp_path), "gptq", ordered=True)
    rewrite(tmp_path, lambda t: t.update({"model.layers.0.mlp.up_proj.bias": torch.zeros(320)}))
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    shards = {name: f"{name.rpartition('.')[2]}.safetensors" for name in tensors}
    for shard in set(shards.values()):
        own = {name: t for name, t in tensors.items() if shards[name] == shard}
        safetensors.torch.save_file(own, tmp_path / shard)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    edit_json(tmp_path / "config.json", drop=["quantization_config"])
    stated = {"bits": 4, "group_size": 64, "desc_act": True, "sym": False}
    (tmp_path / "quantize_config.json").write_text(json.dumps(stated))
    assert error(load(tmp_path), oracle) < BOUND["cpu"]


def test_an_early_autoawq_checkpoint(tmp_path):
    oracle = quantise(save_plain(tmp_path), "awq", group_size=32)
    edit_json(tmp_path / "config.json", drop=["quantization_config"])
    stated = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
    (tmp_path / "quant_config.json").write_text(json.dumps(stated))
    assert error(load(tmp_path), oracle) < BOUND["cpu"]


def test_zero_points_in_a_symmetric_scheme_are_used(tmp_path):
    oracle = quantise(save_plain(tmp_path), "gptq")
    edit_json(tmp_path / "config.json", quantization_config=settings_of("gptq", symmetric=True))
    assert error(load(tmp_path), oracle) < BOUND["cpu"]


@pytest.mark.parametrize("model", [LLAMA, MOE])
def test_graphs_and_random_weights(model, device, tmp_path):
    save_plain(tmp_path, model[0], **model[1])
    edit_json(tmp_path / "config.json", quantization_config=settings_of("gptq", ordered=True))
    prompts, outputs = random_prompts(100, 28), []
    for eager in (False, True):
        engine = load(tmp_path, device, load_format="dummy", disable_cuda_graph=eager)
        for _ in range(3):
            engine._core.flush_cache()
            results = engine.generate(input_ids=prompts, sampling_params=greedy(3))
            outputs.append([result["output_ids"] for result in results])
    assert outputs == outputs[:1] * 6
    assert engine.quantization == "gptq" and all(are_packed(engine))
    weights = matrices(engine)[2].packed.dequantise().float()
    assert abs(weights.mean()) < 1e-3 and 0.01 < weights.std() < 0.03


def test_the_estimate_of_memory_counts_four_bits(tmp_path):
    save_plain(tmp_path, hidden_size=256, intermediate_size=384)
    edit_json(tmp_path / "config.json", quantization_config=settings_of("awq"))
    config = read_config(tmp_path)
    found = matrices(load(tmp_path, load_format="dummy", dtype="float16"))
    layer = sum(tensor.nbytes for matrix in found for tensor in matrix.packed[:3])
    expected = config.layers * layer + 2 * config.vocabulary_weights
    assert weight_bytes(config, torch.float16, config.quantization) == expected

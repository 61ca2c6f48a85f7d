"""Our bf16 logits are no further from an fp32 run than 1.5 times transformers' own bf16 error."""

import pytest
import torch

import sgl_prebuilt as sp
from benchmarks.random_models import SHAPES, random_model
from sgl_prebuilt import ops
from sgl_prebuilt.inference import attention
from support.checkpoints import GRANITE_MOE, QWEN3_MOE, TINY, greedy, load_oracle, random_prompts

BOUND = 1.5
# Unequal, on both sides of page boundaries, long enough to be split, and finishing one by one.
PROMPTS, FORCED = (1, 15, 16, 33, 150), (40, 35, 20, 50, 24)

SMALL = {**TINY, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3}
MODELS = {
    "llama": (
        "llama",
        {
            **SMALL,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "head_dim": 64,
            "hidden_size": 288,
        },
    ),
    "qwen2": ("qwen2", {**SMALL, "head_dim": 64}),
    "qwen3": ("qwen3", {**SMALL, "head_dim": 128}),
    "qwen3_moe": ("qwen3_moe", {**SMALL, **QWEN3_MOE, "head_dim": 128}),
    "granitemoe": ("granitemoe", {**SMALL, **GRANITE_MOE, "head_dim": 64, "intermediate_size": 64}),
}


class Trial:
    def __init__(self, folder, family, settings, device):
        random_model(family, settings, torch.bfloat16, device).save_pretrained(folder)
        self.folder, self.device = folder, device
        self.sequences = random_prompts(*(a + b for a, b in zip(PROMPTS, FORCED, strict=True)))
        self.exact, self.theirs = self._oracle(torch.float32), self._oracle(torch.bfloat16)

    @torch.inference_mode()
    def _oracle(self, dtype):
        model = load_oracle(self.folder, dtype, self.device)
        return [
            model(torch.tensor([sequence], device=self.device)).logits[0, prompt - 1 : -1].float()
            for prompt, sequence in zip(PROMPTS, self.sequences, strict=True)
        ]

    def teacher_forced(self, **options):
        """Runs Engine as it is, but replaces each sampled token by the sequence's own."""
        options = {"max_total_tokens": 4096, **options}
        engine = sp.Engine(self.folder, "bfloat16", device=self.device, **options)
        run, logits = engine._runner.run, [[] for _ in PROMPTS]

        def forcing(step):
            output, forced = run(step), []
            for request, row in zip(step.requests, output.logits, strict=False):
                logits[request.seed].append(row.float().clone())
                forced.append(self.sequences[request.seed][len(request.tokens)])
            # On the device, since reading the tokens is what makes Engine wait for the step.
            return output._replace(tokens=torch.tensor(forced, device=self.device))

        engine._runner.run = forcing
        engine.generate(
            input_ids=[sequence[:n] for n, sequence in zip(PROMPTS, self.sequences, strict=True)],
            sampling_params=[greedy(n, sampling_seed=i) for i, n in enumerate(FORCED)],
        )
        if self.device == "cuda":
            assert all(decoder.replay for decoder in engine._runner._decoders.values())
        return [torch.stack(rows) for rows in logits]

    def error_ratio(self, **options):
        """The worse of two ratios: of each sequence's RMS error, and of the worst position's."""

        def errors(logits):
            return [(a - b).square().mean(-1) for a, b in zip(logits, self.exact, strict=True)]

        ours, theirs = errors(self.teacher_forced(**options)), errors(self.theirs)
        ratios = [a.mean() / b.mean() for a, b in zip(ours, theirs, strict=True)]
        ratios.append(torch.cat(ours).max() / torch.cat(theirs).max())
        ratio = float(torch.stack(ratios).max().sqrt().nan_to_num(torch.inf))
        print(f"error ratio {ratio:.2f}")
        return ratio


@pytest.mark.parametrize("name", MODELS)
def test_the_bound_holds(name, device, tmp_path):
    trial = Trial(tmp_path, *MODELS[name], device)
    assert trial.error_ratio() <= BOUND
    assert trial.error_ratio(max_total_tokens=256, page_size=8) <= BOUND  # with preemption


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", ["llama-3.2-1b", "qwen3-0.6b", "granite-3.1-1b-a400m", "qwen3-30b-a3b-4-layers"]
)
def test_the_bound_holds_at_real_shapes(shape, tmp_path):
    assert Trial(tmp_path, *SHAPES[shape], "cuda").error_ratio() <= BOUND


def test_planted_faults_break_the_bound(device, tmp_path, monkeypatch):
    trial = Trial(tmp_path, *MODELS["llama"], device)
    assert trial.error_ratio() <= BOUND
    rotate, attend = ops.rotary_embedding, ops.paged_decode_attention

    def decode_one_position_late(positions, *others):
        rotate(positions + (len(positions) < sum(PROMPTS)), *others)

    def second_page_is_the_first(query, keys, values, table, *others):
        table = table.clone()
        table[:, 1] = table[:, 0]
        return attend(query, keys, values, table, *others)

    for module, name, fault in (
        (ops, "rotary_embedding", decode_one_position_late),
        (attention, "paged_decode_attention", second_page_is_the_first),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(module, name, fault)
            assert trial.error_ratio() > 2 * BOUND

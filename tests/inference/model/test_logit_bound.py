"""Our bf16 logits are no further from an fp32 run than 1.5 times transformers' own bf16 error."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import sgl_prebuilt as sp
from sgl_prebuilt.inference.model import batch
from support.checkpoints import (
    GEMMA3,
    GPT_OSS,
    GRANITE_MOE,
    QWEN3_MOE,
    TINY,
    greedy,
    load_oracle,
    random_prompts,
    save_model,
)
from support.random_models import REAL_SHAPES, random_model

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly for these")
BOUND = 1.5
# Unequal, on both sides of page boundaries, long enough to be split, and finishing one by one.
PROMPTS, FORCED = (150, 1, 15, 16, 33), (24, 40, 35, 20, 50)

SMALL = {**TINY, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3}
MODELS = {
    family: {**SMALL, "model_type": family, **settings}
    for family, settings in {
        "llama": {
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "head_dim": 64,
            "hidden_size": 288,
        },
        "qwen2": {"head_dim": 64},
        "qwen3": {"head_dim": 128},
        "qwen3_moe": {**QWEN3_MOE, "head_dim": 128},
        "granitemoe": {**GRANITE_MOE, "head_dim": 64, "intermediate_size": 64},
        "mistral": {"head_dim": 128, "sliding_window": 21},
        "gemma3_text": {**GEMMA3, "head_dim": 256, "query_pre_attn_scalar": 256},
        "gpt_oss": {**GPT_OSS, "head_dim": 64, "num_attention_heads": 16, "intermediate_size": 96},
    }.items()
}


class Trial:
    def __init__(self, folder, settings, device, prompts=PROMPTS, forced=FORCED):
        save_model(random_model(settings, torch.bfloat16, device), folder)
        self.folder, self.device, self.prompts, self.forced = folder, device, prompts, forced
        self.sequences = random_prompts(*(a + b for a, b in zip(prompts, forced, strict=True)))
        self.exact, self.theirs = self._oracle(torch.float32), self._oracle(torch.bfloat16)

    @torch.inference_mode()
    def _oracle(self, dtype):
        model, logits = load_oracle(self.folder, dtype, self.device), []
        for first in range(0, len(self.sequences), 50):
            group = [torch.tensor(sequence) for sequence in self.sequences[first : first + 50]]
            logits += model(pad_sequence(group, batch_first=True).to(self.device)).logits.float()
        spans = zip(logits, self.prompts, self.forced, strict=True)
        return [rows[prompt - 1 :][:forced] for rows, prompt, forced in spans]

    def teacher_forced(self, **options):
        """Runs Engine as it is, but replaces each sampled token by the sequence's own."""
        options = {"max_total_tokens": 4096, **options}
        engine = sp.Engine(self.folder, "bfloat16", device=self.device, **options)
        runner, logits = engine._core._runner, [[] for _ in self.prompts]
        launch, self.preempted = runner.launch, set()

        def forcing(step):
            launch(step)
            rows = runner.logits[: len(step.requests)].float().clone()
            forced = []
            for request, (_, end), row in zip(step.requests, step.spans, rows, strict=True):
                if end >= len(request.tokens):
                    logits[request.seed].append(row)
                if step.prefill and request.generated:
                    self.preempted.add(request.seed)
                forced.append(self.sequences[request.seed][end])
            runner.sampled[: len(forced)].copy_(torch.tensor(forced).int(), non_blocking=True)

        runner.launch = forcing
        engine.generate(
            input_ids=[
                sequence[:n] for n, sequence in zip(self.prompts, self.sequences, strict=True)
            ],
            sampling_params=[greedy(n, sampling_seed=i) for i, n in enumerate(self.forced)],
        )
        assert engine._core.pages_in_use == 0
        if self.device == "cuda":
            assert runner._decode_graphs.graph_count > 0
        return [torch.stack(rows) for rows in logits]

    def error_ratio(self, **options):
        """The worse of two ratios: of each sequence's RMS error, and of the worst position's."""

        def errors(logits):
            return [(a - b).square().mean(-1) for a, b in zip(logits, self.exact, strict=True)]

        ours, theirs = errors(self.teacher_forced(**options)), errors(self.theirs)
        ratios = [a.mean() / b.mean() for a, b in zip(ours, theirs, strict=True)]
        ratios.append(torch.cat(ours).max() / torch.cat(theirs).max())
        ratio = float(torch.stack(ratios).max().sqrt().nan_to_num(torch.inf))
        print(f"error ratio {ratio:.2f}, {len(self.preempted)} requests preempted")
        return ratio


@pytest.mark.parametrize("name", MODELS)
def test_the_bound_holds(name, device, tmp_path):
    trial = Trial(tmp_path, MODELS[name], device)
    assert trial.error_ratio() <= BOUND
    tight = {"max_total_tokens": 256, "page_size": 8, "chunked_prefill_size": 40}
    for backend in ("triton", "sdpa"):
        assert trial.error_ratio(**tight, attention_backend=backend) <= BOUND and trial.preempted


@pytest.mark.gpu
@pytest.mark.parametrize("shape", REAL_SHAPES)
def test_the_bound_holds_at_real_shapes(shape, tmp_path):
    assert Trial(tmp_path, REAL_SHAPES[shape], "cuda").error_ratio() <= BOUND


@pytest.mark.gpu
def test_a_thousand_requests_through_a_small_cache(tmp_path):
    lengths = torch.randint(1, 300, (1000,)).tolist(), torch.randint(32, 100, (1000,)).tolist()
    trial = Trial(tmp_path, MODELS["qwen3"], "cuda", *lengths)
    assert trial.error_ratio(max_total_tokens=8192, page_size=2, chunked_prefill_size=512) <= BOUND
    assert len(trial.preempted) > 20


def test_planted_faults_break_the_bound(device, tmp_path, monkeypatch):
    trial = Trial(tmp_path, MODELS["llama"], device)
    assert trial.error_ratio() <= BOUND
    attend = batch.rope_and_attend

    def one_position_late(qkv, cos_sin, *others, **options):
        attend(qkv, cos_sin[1:], *others, **options)

    def second_page_is_the_first(qkv, cos_sin, keys, values, table, *others, **options):
        table = table.clone()
        table[:, 1] = table[:, 0]
        qkv = qkv + 0  # a kernel after the table's
        attend(qkv, cos_sin, keys, values, table, *others, **options)

    for fault in (one_position_late, second_page_is_the_first):
        monkeypatch.setattr(batch, "rope_and_attend", fault)
        assert trial.error_ratio() > 2 * BOUND


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [{"window": 22}, {"sinks": None}])
def test_a_wrong_window_or_dropped_sinks_break_the_bound(fault, tmp_path, monkeypatch):
    trial, attend = Trial(tmp_path, MODELS["gpt_oss"], "cuda"), batch.rope_and_attend

    def faulty(*arguments, **options):
        attend(*arguments, **{key: fault.get(key, value) for key, value in options.items()})

    monkeypatch.setattr(batch, "rope_and_attend", faulty)
    assert trial.error_ratio() > BOUND


def test_a_prefill_that_finishes_only_the_last_rows(device, tmp_path):
    settings = {**MODELS["qwen3"], "max_position_embeddings": 4096}
    assert Trial(tmp_path, settings, device, (30, 2100, 1), (4, 4, 4)).error_ratio() <= BOUND

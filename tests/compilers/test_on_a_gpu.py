"""Whole programs on a real GPU: each is served with the results that it had when recorded."""

import pytest

from support.programs import Program, hits, needs

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]
SOURCE = """
import torch
torch.manual_seed(0)

def show(*tensors):
    result(b"".join(t.detach().float().cpu().numpy().tobytes() for t in tensors))

def fine_tune():
    from peft import LoraConfig, get_peft_model
    from transformers import BertConfig, BertForSequenceClassification
    sizes = dict(vocab_size=1000, hidden_size=256, intermediate_size=512, num_attention_heads=4)
    model = BertForSequenceClassification(BertConfig(num_hidden_layers=2, **sizes))
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    lora = LoraConfig(r=8, target_modules=["query", "value"], task_type="SEQ_CLS")
    model = get_peft_model(model, lora).cuda().train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    compiled, optimizer = torch.compile(model), torch.optim.SGD(trained, lr=0.1)
    for _ in range(3):
        ids = torch.randint(1000, (6, 50), device="cuda")
        mask = (torch.arange(50, device="cuda") < 25 + ids[:, :1] % 25).long()
        with torch.autocast("cuda", torch.bfloat16):
            loss = compiled(input_ids=ids, attention_mask=mask, labels=ids[:, 0] % 2).loss
        loss.backward()
        optimizer.step()
        show(loss, *trained)

def with_cpu_ops():
    mixed = lambda x, y: (x.softmax(-1) * torch.rand([]), (y.half().sin() * 2).sum(0))
    show(*torch.compile(mixed)(torch.randn(64, 256, device="cuda"), torch.randn(32, 128)))

def cpp_wrapper():
    layer = torch.compile(lambda x: (x @ x).relu().sum(-1), options={"cpp_wrapper": True})
    show(layer(torch.randn(256, 256, device="cuda")))

def cupy():
    import cupy
    x = cupy.arange(128, dtype=cupy.float32)
    source = 'extern "C" __global__ void halve(float* x) { x[threadIdx.x] /= 2; }'
    cupy.RawKernel(source, "halve")((1,), (128,), (x,))
    result((cupy.sin(x) + 1).get().tobytes())

def jiterator():
    show(torch.special.i1e(torch.randn(64, device="cuda")))

def cudnn():
    q = torch.randn(2, 4, 128, 64, device="cuda", dtype=torch.bfloat16)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        show(torch.nn.functional.scaled_dot_product_attention(q, q, q))
    import glob
    print("entries", len(glob.glob(os.environ["CUDA_CACHE_PATH"] + "/*/*/*")))
"""


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        pytest.param("fine_tune", "inductor", marks=needs("peft")),
        ("with_cpu_ops", "inductor"),
        ("cpp_wrapper", "inductor"),
        pytest.param("cupy", "nvrtc", marks=needs("cupy")),
    ],
)
def test_it_is_served_with_the_recorded_results(tmp_path, step, kind):
    program = Program(tmp_path, SOURCE)
    recorded = program.record(f"{step}()")
    assert "cannot serve" not in recorded.stderr
    program.build()
    served = program.serve(f"{step}()")
    assert served.results == recorded.results != [] and hits(served, kind)


def test_what_native_code_compiles_is_served_from_its_files(tmp_path):
    program = Program(tmp_path, SOURCE)
    recorded = program.record("jiterator()", "cudnn()")
    program.build()
    origins = {found.origin for found in program.artifacts("nvrtc")}
    assert origins == {"torch's jiterator", "the driver's cache"}
    served = program.serve("jiterator()", "cudnn()")
    assert served.stdout == recorded.stdout
    other = program.serve("show(torch.special.i0e(torch.ones(4, device='cuda')))", status=1)
    assert ["i0e" in row["name"] for row in other.summary["misses"]] == [True]

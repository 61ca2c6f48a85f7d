"""torch.compile on a real GPU: recorded, built, and served with no compiler, cache or tuning."""

import json
import sys

import pytest

from sgl_prebuilt.recording import lockfile
from support import commands
from support.triton_stubs import misses

pytestmark = [pytest.mark.gpu, pytest.mark.toolchain]

PROGRAM = """
import hashlib, json, os, sys, torch
from torch._dynamo.utils import counters
from torch._inductor.runtime import benchmarking

timings, tools = [], []

def count(cls, name):
    original = getattr(cls, name)
    setattr(cls, name, lambda *args, **kwargs: timings.append(name) or original(*args, **kwargs))

def note_tool(event, arguments):
    if event == "subprocess.Popen":
        words = list(map(str, arguments[1]))
        if any(word.endswith((".c", ".cpp", ".ptx")) for word in words):
            tools.append(os.path.basename(words[0]))

for name in ("benchmark", "benchmark_gpu"):
    count(type(benchmarking.benchmarker), name)
sys.addaudithook(note_tool)

mode, rows = sys.argv[1], int(sys.argv[2])
torch.backends.cudnn.benchmark = "BENCHMARK" in os.environ
torch.manual_seed(0)
layers = torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.LayerNorm(512), torch.nn.Softmax(-1)
model, x = torch.nn.Sequential(*layers).cuda().half(), torch.randn(rows, 256).cuda().half()
compiled = torch.compile(model, mode=mode)
with torch.no_grad():
    for _ in range(3):  # max-autotune captures a CUDA graph at the second call, then replays it
        out = compiled(x).clone()
    torch.testing.assert_close(out, model(x), atol=1e-4, rtol=2e-2)
print(json.dumps({
    "result": hashlib.sha256(out.cpu().numpy().tobytes()).hexdigest(),
    "timings": len(timings),
    "tools": tools,
    "compiled": counters["inductor"]["fxgraph_cache_miss"],
}))
"""

ATTENTION = """
import sys, torch
from torch.nn.attention import SDPBackend, sdpa_kernel

def attend(q, a, b):
    return torch.nn.functional.scaled_dot_product_attention(q, q, q), a.sin(), b.cos()

options = {"combo_kernels": True, "benchmark_combo_kernel": True}
inputs = [torch.ones(2, 4, size, 64, device="cuda").half() for size in (128, 32, 48)]
torch.backends.cudnn.benchmark = "benchmark" in sys.argv
with sdpa_kernel(getattr(SDPBackend, sys.argv[1])):
    compiled = torch.compile(attend, options=options)
    torch.testing.assert_close(compiled(*inputs), attend(*inputs))
"""


SKIPPED = """
import sys, torch

attend = torch.compile(lambda q: torch.nn.functional.scaled_dot_product_attention(q, q, q) + 1)
for batch in sys.argv[1:]:
    attend(torch.ones(int(batch), 4, 128, 64, device="cuda").half())
print(torch._dynamo.utils.counters["stats"]["unique_graphs"])
"""


def test_a_trace_from_after_the_first_attention_needs_no_tracing_when_it_comes_first(tmp_path):
    (tmp_path / "app.py").write_text(SKIPPED)
    program = ["--", sys.executable, tmp_path / "app.py"]
    commands.cli("record", *program, 8, 3, cwd=tmp_path)
    wheel = commands.build("kernels.lock", output=tmp_path, archs="", cwd=tmp_path)
    assert commands.cli("run", "--strict", "--pack", wheel, *program, 5).stdout.split() == ["0"]


def test_a_graph_is_not_served_to_another_attention_backend(tmp_path):
    (tmp_path / "app.py").write_text(ATTENTION)
    program = ["--", sys.executable, tmp_path / "app.py"]
    commands.cli("record", *program, "FLASH_ATTENTION", cwd=tmp_path)
    wheel = commands.build("kernels.lock", output=tmp_path, archs="", cwd=tmp_path)
    strict, bare = ["run", "--strict", "--pack", wheel, *program], {"PATH": ""}
    commands.cli(*strict, "FLASH_ATTENTION", "benchmark", env=bare)
    (miss,) = misses(commands.cli(*strict, "EFFICIENT_ATTENTION", env=bare, status=1))
    assert "sdp_enabled is" in miss


@pytest.mark.parametrize("mode", ["default", "max-autotune"])
def test_a_model_is_served_with_the_recorded_bits(tmp_path, mode):
    (tmp_path / "app.py").write_text(PROGRAM)
    program = ["--", sys.executable, tmp_path / "app.py", mode]
    cold = {name: str(tmp_path / name) for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
    run = commands.cli("record", *program, 64, cwd=tmp_path, env=cold)
    recorded = json.loads(run.stdout.splitlines()[-1])
    assert recorded["compiled"] == 1 and "cannot serve" not in run.stderr
    assert recorded["timings"] or mode == "default"
    artifacts = lockfile.read(tmp_path / "kernels.lock")["triton_cache"].artifacts.values()
    assert 1 <= sum(found.origin == "Inductor" for found in artifacts) <= 4  # no losing candidate

    wheel = commands.build("kernels.lock", output=tmp_path, archs="", cwd=tmp_path)
    strict = ["run", "--strict", "--pack", wheel, *program]
    bare = dict.fromkeys(cold, "/proc/unwritable") | {"PATH": ""}
    served = json.loads(commands.cli(*strict, 64, env=bare).stdout.splitlines()[-1])
    assert served == {"result": recorded["result"], "timings": 0, "tools": [], "compiled": 0}

    # This setting is in the key, and changes no kernel of this model.
    other = commands.cli(*strict, 64, env=bare | {"BENCHMARK": "1"}, status=int(mode != "default"))
    if mode == "default":
        assert json.loads(other.stdout.splitlines()[-1]) == served | {"compiled": 1}
    else:
        assert "cudnn_benchmark is True, not False" in misses(other)[0]

    refused = misses(commands.cli(*strict, 128, env=bare, status=1))
    assert any("float16[128, 256] (recorded: [64, 256])" in line for line in refused), refused

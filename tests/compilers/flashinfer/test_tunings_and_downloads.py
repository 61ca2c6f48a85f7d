"""The real FlashInfer, with an op and a download server of the test's own."""

import hashlib
import http.server
import threading
from functools import partial

from support.programs import Program, hits, needs

pytestmark = needs("flashinfer")
ENV = {"FLASHINFER_CUDA_ARCH_LIST": "9.0a"}
TUNED = """
import torch
from support.flashinfer_on_cpu import launched, tuner
from flashinfer.autotuner import TunableRunner, TuningConfig, autotune

class Product(TunableRunner):
    def __init__(self, split):
        self.split = split

    def get_valid_tactics(self, inputs, profile):
        return [(64, 1), (128, 2), (256, 4)]

    def forward(self, inputs, tactic=-1, **kwargs):
        return 1.0 + abs(tactic[0] - int(os.environ.get("BEST", "128")))

def go(rows=8, dtype=torch.float32, split=1, tune=True, **options):
    choose = lambda: tuner.choose_one("product", runners, TuningConfig(), inputs)[1]
    runners, inputs = [Product(split)], [torch.ones(rows, 4, dtype=dtype)]
    tuner.clear_cache()
    launched.clear()
    with autotune(tune, **options):
        choose()
    result(choose(), len(launched))
"""
DOWNLOADS = """
from flashinfer.jit import cubin_loader

def go(name, sha256):
    result(cubin_loader.get_artifact(name, sha256).decode())
    result((cubin_loader.FLASHINFER_CUBIN_DIR / name).read_text())
"""


def test_a_tactic_is_served_untimed_and_any_change_is_a_miss(tmp_path):
    program = Program(tmp_path, TUNED, env=ENV)
    assert program.record("go()").results[0].startswith("(128, 2) ")
    program.build()
    changes = "go(rows=9)", "go(dtype=torch.float16)", "go(split=2)"
    served = program.serve("go(tune=False)", "go()", *changes, env={"BEST": "64"}, status=1)
    assert served.results[:2] == ["-1 0", "(128, 2) 0"] and hits(served, "flashinfer") == 1
    assert len(served.results) == 5 and all("would be tuned" in x for x in served.results[2:])


def test_a_download_is_served_with_no_server(tmp_path):
    steps = {}
    for name in ("warm", "new", "other"):
        (tmp_path / "server/abc").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"server/abc/{name}.cubin").write_text(name)
        steps[name] = f"go('abc/{name}.cubin','{hashlib.sha256(name.encode()).hexdigest()}')"
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "server")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = {"FLASHINFER_CUBINS_REPOSITORY": f"http://127.0.0.1:{server.server_port}/"}
        program = Program(tmp_path, DOWNLOADS, env=ENV | address | {"NO_PROXY": "127.0.0.1"})
        program.warm_up(steps["warm"])
        program.record(steps["warm"], steps["new"])
        server.shutdown()
    program.build()
    *served, miss = program.serve(*steps.values(), status=1).results
    assert served == ["warm", "warm", "new", "new"]
    assert "other.cubin (a file of FlashInfer) is in no pack, and would be downloaded" in miss

"""Reads the jobs of sglang_engines.py, and runs each in a child of its own."""

import json
import multiprocessing
import os
import sys
from pathlib import Path

from support.ports import free_port


def run(job, device):
    log = os.open(job["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    os.environ |= job["env"]
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{job['log']}.rendezvous"
    exec(job["prelude"], {})
    import sglang

    options = {
        "device": device,
        "dtype": "float32" if device == "cpu" else "bfloat16",
        "attention_backend": "fa3",
        "skip_tokenizer_init": True,
        "grammar_backend": "none",
        "max_total_tokens": 2048,
        "max_running_requests": 16,
        "mem_fraction_static": 0.97,  # the GPU may be shared
        "host": "127.0.0.1",
        "nccl_port": free_port(),
        "log_level": "warning",
    }
    engine = sglang.Engine(**options | job["options"])
    try:
        results = [getattr(engine, method)(**arguments) for method, arguments in job["calls"]]
        Path(job["results"]).write_text(json.dumps(results, default=str))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    device = sys.argv[1]
    if device == "cpu":
        from support import sglang_on_cpu

        sglang_on_cpu.stand_in_for_absent_packages()
        sglang_on_cpu.pose_as_hopper()
    for line in sys.stdin:
        child = multiprocessing.get_context("fork").Process(
            target=run, args=(json.loads(line), device)
        )
        child.start()
        child.join()
        print("done", flush=True)

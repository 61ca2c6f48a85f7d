import json

import pytest
import torch

from sgl_prebuilt.bench import measure as benchmark
from sgl_prebuilt.bench.shapes import SHAPES
from sgl_prebuilt.cli import main
from sgl_prebuilt.inference.checkpoint.config import read_config


def test_a_model_with_random_weights(folder, capsys):
    (folder / "model.safetensors").unlink()
    options = ["--model", str(folder), "--random-weights", "--device", "cpu", "--new-tokens", "20"]
    assert main(["bench", *options, "--cases", "1/8", "3/20", "--json"]) == 0
    out, table = capsys.readouterr()
    results = json.loads(out)["results"]
    assert [(result["batch"], result["prompt"]) for result in results] == [(1, 8), (3, 20)]
    assert results[1]["tokens_per_s"] == pytest.approx(3e3 / results[1]["step_ms"])
    assert table.count("of the bandwidth limit") == 2


def test_the_floor_counts_every_matrix_once(tmp_path):
    benchmark.save_shape(SHAPES["llama-3.2-1b"], tmp_path)
    norms = 33 * 2048
    assert (
        benchmark._layer_weights(read_config(tmp_path), 1) == 1_235_814_400 - norms - 128_256 * 2048
    )


def test_startup_on_saved_random_weights(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "_REPEATS", 1)
    cpu = torch.device("cpu")
    benchmark.save_shape(json.loads((tiny / "config.json").read_text()), tmp_path, cpu)
    assert set(benchmark.measure_startup(tmp_path, "bfloat16", cpu)) == {"first_token_s", "floor_s"}
    (tmp_path / "config.json").unlink()
    with pytest.raises(ValueError, match="first_token_s failed"):
        benchmark.measure_startup(tmp_path, "bfloat16", cpu)


def test_startup_refuses_a_shape_whose_weights_it_cannot_save(capsys):
    assert main(["bench", "--shape", "gpt-oss-20b", "--startup", "--device", "cpu"]) != 0
    assert "--startup saves bf16 weights" in capsys.readouterr().err

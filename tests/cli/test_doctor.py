import contextlib
import io
import json

import pytest

from sgl_prebuilt.cli import doctor, main

pytestmark = pytest.mark.fake_driver


def consult(*options, torch=("2.11.0", "12.8")):
    doctor._installed_torch = lambda: torch and dict(zip(("version", "cuda"), torch, strict=True))
    outputs = []
    for form in (["--json"], []):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status = main(["doctor", *form, *options])
        outputs.append(output.getvalue())
    report = json.loads(outputs[0])
    assert report["ok"] == (status == 0)
    assert all(problem in outputs[1] for problem in report["problems"])
    return report


def test_a_machine_that_fits(driver):
    report = consult("--require-gpu")
    assert (report["ok"], report["driver_cuda"]) == (True, "13.0")
    assert [gpu["target"] for gpu in report["gpus"]] == ["sm_90a"]


def test_no_gpu_is_a_fault_only_if_one_is_required(driver):
    driver.capabilities = []
    assert consult()["ok"] and "CUDA_ERROR_NO_DEVICE" in consult()["notes"][0]
    assert not consult("--require-gpu")["ok"]


def test_an_unsupported_gpu_beside_a_supported_one(driver):
    driver.capabilities = [90, 75]
    (problem,) = consult()["problems"]
    assert "no code for cuda:1 (Fake GPU, sm_75)" in problem


def test_a_driver_that_is_too_old(driver):
    driver.version = 11080
    assert "supports CUDA 11.8. Install NVIDIA driver 5" in consult()["problems"][0]


@pytest.mark.parametrize(
    ("torch", "complaint"),
    [
        (("2.13.0", "13.0"), "needs a driver for CUDA 13.0, but this one supports CUDA 12.2"),
        (("2.7.1", "12.6"), "older than 2.8"),
    ],
)
def test_a_torch_that_does_not_fit(driver, torch, complaint):
    driver.version = 12020
    problem = consult(torch=torch)["problems"][-1]
    assert complaint in problem
    assert "pip install" in problem and "download.pytorch.org/whl/cu129" in problem


@pytest.mark.parametrize("torch", [None, ("2.7.1", "12.6"), ("2.13.0+cpu", None)])
def test_a_current_driver_gets_a_current_torch(driver, torch):
    report = consult(torch=torch)
    (advice,) = report["problems"] + report["notes"]
    assert advice.endswith("Run `pip install --force-reinstall 'torch>=2.8'`.")


def test_an_older_driver_is_told_that_its_index_is_frozen(driver):
    driver.version = 12080
    (advice,) = consult(torch=None)["notes"]
    assert "Install NVIDIA driver 580" in advice and "gets no new ones" in advice


def test_a_cpu_torch_beside_a_gpu(driver):
    assert "built without CUDA" in consult(torch=("2.13.0+cpu", None))["problems"][0]


def test_the_real_torch_is_read():
    import torch

    assert doctor._installed_torch() == {"version": torch.__version__, "cuda": torch.version.cuda}

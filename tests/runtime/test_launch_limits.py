"""Block sizes and shared memory, as the driver and each GPU limit them."""

import pytest
import torch

import sgl_prebuilt as sp
from sgl_prebuilt.pack.reader import installed_pack
from sgl_prebuilt.pack.targets import TARGETS
from support import commands
from support.fake_tensors import on_gpu

pytestmark = pytest.mark.toolchain

SOURCE = """
namespace sglang {
__global__ void __launch_bounds__(256) stage(int* out, int bytes) {
  extern __shared__ char staged[];
  staged[bytes - 1 - threadIdx.x] = 1;
  __syncthreads();
  atomicAdd(out, staged[bytes - blockDim.x + threadIdx.x]);
}
}
"""
# Three variants of one function. The first is the most specialised, and only some GPUs hold it.
VARIANTS = """
from sgl_prebuilt.build import CudaKernel, Variant

KERNELS = [CudaKernel("stage", "stage.cu", [
    Variant("large", "out: *i32, bytes: i32 % 16", threads=256, dynamic_shared=150_000),
    Variant("medium", "out: *i32, bytes: i32 % 8", threads=64, dynamic_shared=90_000),
    Variant("small", "out: *i32, bytes: i32", threads=32, dynamic_shared=1000),
], fuse_multiply_add=True)]
"""
SIZES = (1024, 1000, 999, 1000, 1024)


@pytest.fixture(scope="module")
def staging_wheel(tmp_path_factory):
    project = tmp_path_factory.mktemp("limits") / "limits"
    commands.cli("new", project)
    for file in (project / "kernels").iterdir():
        file.unlink()
    (project / "kernels/stage.cu").write_text(SOURCE)
    (project / "kernels/stage_variants.py").write_text(VARIANTS)
    return commands.build(project, output=project, archs="80,90a")


@pytest.mark.fake_driver
def test_each_gpu_gets_the_variants_that_it_has_room_for(driver, staging_wheel):
    driver.capabilities = [80, 89]
    stage = sp.load_kernels(staging_wheel).stage
    for ordinal in (0, 1):
        for size in SIZES:
            stage[(1,)](on_gpu(torch.zeros(1, dtype=torch.int32), ordinal), size)
    threads = [launch.threads for launch in driver.launches]
    assert threads == [*(256, 64, 32, 64, 256), *(64, 64, 32, 64, 64)]


@pytest.mark.gpu
def test_variants_of_one_function_keep_their_shared_memory(staging_wheel):
    stage = sp.load_kernels(staging_wheel).stage
    out = torch.zeros(1, dtype=torch.int32, device="cuda")
    for size in (149_984, 89_992, 999, 89_992, 149_984):
        stage[(1,)](out, size)
    assert out.item() == 2 * (256 + 64) + 32


def test_our_own_kernels_fit_every_gpu_that_their_target_serves():
    for _, target, unit in installed_pack().units():
        assert all(entry.shared <= TARGETS[target].max_shared for entry in unit.variants.values())

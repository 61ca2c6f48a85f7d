"""Plans pass arguments by the names in a variant list, so those must be the kernel's own."""

import re

import pytest

from sgl_prebuilt.build import CudaKernel
from sgl_prebuilt.build.variant_lists import collect_jobs, read_variant_lists
from sgl_prebuilt.pack.targets import TARGETS
from support import commands

JOBS = collect_jobs(read_variant_lists([commands.ROOT / "cuda"]), [TARGETS["sm_90a"]])


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_a_cuda_variant_names_its_parameters_as_the_source_does(job):
    assert isinstance(job.kernel, CudaKernel)
    name = {new: old for old, new in job.kernel.defines.items()}.get(
        job.kernel.name, job.kernel.name
    )
    declaration = re.search(rf"__global__[^;{{]*\s{name}\(([^)]*)\)", job.source.read_text())
    names = [re.findall(r"\w+", parameter)[-1] for parameter in declaration[1].split(",")]
    for variant in job.variants:
        assert [param.name for param in variant.params()] == names

"""Plans pass arguments by the names in a variant list, so those must be the kernel's own."""

import re

import pytest

from sgl_prebuilt.build import CudaKernel
from sgl_prebuilt.build.variant_lists import collect_jobs, read_variant_lists
from sgl_prebuilt.pack.targets import TARGETS
from support import commands

JOBS = collect_jobs(read_variant_lists([commands.ROOT / "cuda"]), [TARGETS["sm_90a"]])

HEADERS = "".join(path.read_text() for path in (commands.ROOT / "cuda").rglob("*.cuh"))
#: The lists of parameters that several kernels have in common.
MACROS = dict(re.findall(r"#define (\w+_PARAMETERS)(?:\(\w+\))?(.*)", HEADERS.replace("\\\n", "")))


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_a_cuda_variant_names_its_parameters_as_the_source_does(job):
    assert isinstance(job.kernel, CudaKernel)
    renamed = {new: old for old, new in job.kernel.defines.items()}
    name, source = renamed.get(job.kernel.name, job.kernel.name), job.source.read_text()
    for _ in range(2):  # a list may hold another
        source = re.sub(r"(\w+_PARAMETERS)(\([\w ]+\))?", lambda found: MACROS[found[1]], source)
    declaration = re.search(rf"__global__[^;{{]*\s{name}\(([^)]*)\)", source)
    names = [re.findall(r"\w+", parameter)[-1] for parameter in declaration[1].split(",")]
    for variant in job.variants:
        assert [param.name for param in variant.params()] == names

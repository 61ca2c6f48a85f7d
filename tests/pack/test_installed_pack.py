import io
from dataclasses import replace

import pytest
from elftools.elf.elffile import ELFFile
from hypothesis import given, strategies as st

from sgl_prebuilt.pack.audit import audit_pack
from sgl_prebuilt.pack.cubin import disagreements, parse_cubin
from sgl_prebuilt.pack.elf import Elf
from sgl_prebuilt.pack.flavours import cuda_release
from sgl_prebuilt.pack.reader import installed_pack
from sgl_prebuilt.pack.targets import TARGETS, best_target

PACK = installed_pack()
ENTRY = PACK.unit("sampling", "sm_90a").variants["bf16_vector"]
CUBIN = PACK.cubin(ENTRY)
CUDA = cuda_release(PACK.manifest.flavour)


def test_every_entry_agrees_with_its_cubin():
    assert audit_pack(PACK) == []


def test_cuda_kernels_are_in_the_namespace_and_spills_are_bounded():
    for kernel, target, unit in PACK.units():
        for variant, entry in unit.variants.items():
            assert unit.language == "triton" or entry.symbol.startswith("_ZN6sglang")
            # A few words are tolerated on the targets that nothing has been tuned for.
            allowed = 0 if target == "sm_90a" or kernel == "gated_activation" else 32
            assert entry.stack <= allowed, (kernel, variant, target)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"symbol": "other"}, "no kernel other"),
        ({"params": ENTRY.params[:-1]}, "parameter layout"),
        ({"threads": 2048}, "the cubin allows at most 1024"),
        ({"static_shared": 0}, "static shared memory"),
        ({"dynamic_shared": 230_000}, "sm_90a has 232448"),
        ({"registers": 1}, "registers"),
        ({"stack": 8}, "stack"),
    ],
)
def test_a_false_claim_is_found(change, complaint):
    (found,) = disagreements(replace(ENTRY, **change), parse_cubin(CUBIN), TARGETS["sm_90a"], CUDA)
    assert complaint in found


def test_a_triton_kernel_needs_exactly_its_threads():
    entry = next(iter(PACK.unit("gated_activation", "sm_90a").variants.values()))
    cubin, fewer = parse_cubin(PACK.cubin(entry)), replace(entry, threads=32)
    assert disagreements(fewer, cubin, TARGETS["sm_90a"], CUDA) == [
        f"threads: the manifest says 32, the cubin needs {entry.threads}"
    ]


def test_our_own_kernels_are_launched_with_their_launch_bounds():
    """They are written for that many threads, although the driver would accept fewer."""
    for kernel, target, unit in PACK.units():
        cubins = {entry.cubin: entry for entry in unit.variants.values()}
        cubins = {file: parse_cubin(PACK.cubin(entry)) for file, entry in cubins.items()}
        for variant, entry in unit.variants.items():
            bound = cubins[entry.cubin].functions[entry.symbol].threads[-1]
            if "kRegisters" in entry.constants:  # nvcc takes either that bound or the threads'
                bound = entry.constants["kThreads"]
            assert entry.threads == bound, (kernel, variant, target)


def test_another_target_or_compiler_is_found():
    assert disagreements(ENTRY, parse_cubin(CUBIN), TARGETS["sm_100a"], "11.8") == [
        "target: the manifest says sm_100a, the cubin has sm_90a",
        f"CUDA release: the manifest says 11.8, the cubin has {CUDA}",
    ]


@pytest.mark.parametrize("target", PACK.manifest.targets)
def test_the_elf_reader_agrees_with_pyelftools(target):
    data = PACK.cubin(PACK.unit("kv_store", target).variants["bytes16"])
    ours, theirs = Elf(data), ELFFile(io.BytesIO(data))
    sizes = {section.name: section["sh_size"] for section in theirs.iter_sections()}
    assert {name: section.size for name, section in ours.sections.items()} == sizes
    symbols = theirs.get_section_by_name(".symtab").iter_symbols()
    assert [symbol.name for symbol in ours.symbols()] == [symbol.name for symbol in symbols]


@given(st.integers(0, len(CUBIN) - 4096))
def test_a_truncated_cubin_is_a_value_error(length):
    with pytest.raises(ValueError, match="ELF"):
        parse_cubin(CUBIN[:length])


@given(st.integers(50, 130), st.sets(st.sampled_from([*TARGETS, "sm_999x"])))
def test_target_choice(capability, shipped):
    # Up to sm_89, code runs on later chips of its generation; from sm_90a on, only on its own chip.
    generation = range(capability, capability // 10 * 10 - 1, -1)
    best_first = [f"sm_{c}" for c in generation] if capability < 90 else [f"sm_{capability}a"]
    chosen = best_target(capability, shipped)
    assert (chosen and chosen.name) == next((name for name in best_first if name in shipped), None)

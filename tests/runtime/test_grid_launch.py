"""`kernel[grid](args)` on the real launcher and a fake driver."""

import struct
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import sgl_prebuilt as sp
from sgl_prebuilt import _launcher
from support import commands, fake_tensors
from support.fake_tensors import on_gpu

pytestmark = [pytest.mark.toolchain, pytest.mark.fake_driver]

SCALARS = ("u1", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "fp32", "fp64")
SOURCE = f"""
import triton
import triton.language as tl

@triton.jit
def add(x, bias, count, amount=1.5, TWICE: tl.constexpr = False, BLOCK: tl.constexpr = 32):
    at = tl.arange(0, BLOCK)
    if bias is not None:
        amount += tl.load(bias)
    tl.store(x + at, tl.load(x + at, at < count) + amount * (1 + TWICE), at < count)

@triton.jit
def cast(x, SIGN: tl.constexpr, TO: tl.constexpr = tl.float16):
    tl.store(x, SIGN * tl.load(x).to(TO))

@triton.jit
def scalars(out, {", ".join(SCALARS)}):
    tl.store(out, {" + ".join(f"{name}.to(tl.float64)" for name in SCALARS)})
"""
VARIANTS = f"""
from sgl_prebuilt.build import *
usual = {{"bias": None, "TWICE": False, "BLOCK": 32}}
add = [
    Variant("general", "x: *fp32, count: i64, amount: fp32", usual, threads=32),
    Variant("narrow", "x: *fp32, count: i32, amount: fp32", usual, threads=64),
    Variant("aligned", "x: *fp32 % 16, count: i32 % 16, amount: fp32", usual, threads=128),
    Variant("one", "x: *fp32, amount: fp32", usual | {{"count": 1}}, threads=256),
    Variant("twice", "x: *fp32, count: i64, amount: fp32", usual | {{"TWICE": True}}, threads=512),
    Variant("biased", "x: *fp32, bias: *fp32, count: i64, amount: fp32",
            {{"TWICE": False, "BLOCK": 32}}, threads=1024),
]
cast = [
    Variant(name, "x: *fp32", {{"TO": Expression(to), "SIGN": sign}}, threads=threads)
    for name, sign, to, threads in (
        ("plus", 1, "tl.float16", 32), ("minus", -1, "tl.float16", 64), ("a", 1, "tl.bfloat16", 128)
    )
]
scalars = [Variant("all", "out: *fp64, {", ".join(f"{name}: {name}" for name in SCALARS)}")]
KERNELS = [
    TritonKernel(name, "source.py", globals()[name], fuse_multiply_add=False)
    for name in ("add", "cast", "scalars")
]
"""
VARIANT_BY_THREADS = dict(
    zip(
        (32, 64, 128, 256, 512, 1024),
        ("general", "narrow", "aligned", "one", "twice", "biased"),
        strict=True,
    )
)


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project") / "launches"
    commands.cli("new", folder)
    (folder / "kernels/source.py").write_text(SOURCE)
    (folder / "kernels/scale_variants.py").write_text(VARIANTS)
    return commands.build(folder, output=folder)


def floats(offset=0, ordinal=0):
    return on_gpu(torch.zeros(64)[offset:], ordinal)


def test_the_most_specific_variant_is_chosen_however_it_is_called(driver, pack):
    add, x = sp.load_kernels(pack).add[(1,)], floats()
    calls = [
        ("aligned", (x, None, 32), {}),
        ("aligned", (), {"count": np.int64(48), "x": x, "bias": None}),
        ("narrow", (x, None, 17), {}),
        ("narrow", (floats(offset=1), None, 32), {}),
        ("general", (x, None, 2**31), {}),
        ("general", (x, None, 32), {"num_warps": 1}),
        ("one", (x, None, 1), {}),
        ("twice", (x, None, 32, 2, True), {}),
        ("twice", (x, None, 32), {"TWICE": True}),
        ("biased", (x, x, 32), {}),
    ]
    for _, args, kwargs in calls * 2:
        add(*args, **kwargs)
    chosen = [VARIANT_BY_THREADS[launch.threads] for launch in driver.launches]
    assert chosen == [name for name, _, _ in calls] * 2
    assert driver.launches[0].params[:3] == [x.data_ptr(), 32, 0x3FC00000]


def test_the_remembered_variant_is_the_one_that_a_fresh_choice_gives(driver, pack):
    warm = sp.load_kernels(pack).add
    counts = st.sampled_from([0, 1, 16, 2**31, 2**40]).flatmap(lambda n: st.integers(n - 2, n + 2))

    @given(counts, st.booleans(), st.integers(0, 4), st.booleans())
    def check(count, negative, offset, twice):
        for kernel in (warm, sp.load_kernels(pack).add):
            kernel[(1,)](floats(offset), None, -count if negative else count, TWICE=twice)
        assert driver.launches[-1].threads == driver.launches[-2].threads

    check()


def test_a_new_count_or_seed_is_no_new_choice(driver):
    x = floats()
    keys = {
        _launcher.classify((x, n, n / 7), (False,) * 3, None) for n in range(2**20 + 1, 2**21, 4098)
    }
    assert len(keys) == 1


def test_a_dict_of_options_is_remembered_by_its_content(driver):
    tables = [{"a": "x.bc"}, {"a": "x.bc"}, {"a": "y.bc"}, {"b": "x.bc"}, {}]
    x = floats()
    assert len({_launcher.classify((x, table), (False, True), None) for table in tables}) == 4


def test_every_scalar_type_arrives_whole_or_is_refused(driver, pack):
    scalars, out = sp.load_kernels(pack).scalars[(1,)], on_gpu(torch.zeros(1, dtype=torch.float64))
    values = [
        True,
        -128,
        -(2**15),
        -(2**31),
        -(2**63),
        255,
        2**16 - 1,
        2**32 - 1,
        2**64 - 1,
        0.1,
        0.1,
    ]
    scalars(out, *values)
    words = struct.unpack("<BBHIQBHIQIQ", struct.pack("<?bhiqBHIQfd", *values))
    assert driver.launches[0].params[1:12] == list(words)
    for position, name in enumerate(SCALARS[:-1]):
        past = 1e39 if name == "fp32" else values[position] + (-1 if name[0] == "i" else 1)
        with pytest.raises(sp.UnsupportedError, match=f"{name} is .*, not within {name}"):
            scalars(out, *values[:position], past, *values[position + 1 :])
    assert len(driver.launches) == 1


def test_grids(driver, pack):
    add, arguments = sp.load_kernels(pack).add, (floats(), None, 96)
    add[lambda meta: [meta["count"] // meta["BLOCK"], 2]](*arguments)
    add[0, 5](*arguments)
    assert [launch.grid for launch in driver.launches] == [(3, 2, 1)]
    with pytest.raises(TypeError, match=r"the grid must be a tuple such as \(blocks,\), not 4"):
        add[4](*arguments)
    with pytest.raises(ValueError, match="past CUDA's limit"):
        add[1, 65536](*arguments)
    with pytest.raises(TypeError, match="needs a grid"):
        add(*arguments)


def test_the_device_and_stream_are_the_tensors_in_any_thread(driver, pack):
    driver.capabilities, fake_tensors.streams[1] = [80, 90], 77

    class Subclass(type(floats(ordinal=1))):
        pass

    add = sp.load_kernels(pack).add[(1,)]
    thread = threading.Thread(target=add, args=(floats(ordinal=1).as_subclass(Subclass), None, 5))
    thread.start()
    thread.join()
    assert [(launch.device, launch.stream) for launch in driver.launches] == [(1, 77)]
    with pytest.raises(sp.UnsupportedError, match="has no code for cuda:0"):
        add(floats(), None, 5)


def test_wrong_calls_launch_nothing(driver, pack):
    kernels, x = sp.load_kernels(pack), floats()
    add = kernels.add[(1,)]
    add(x, x, 5)
    for error, message, call in [
        (sp.UnsupportedError, "x is a tensor of fp16, not of fp32", lambda: add(x.half(), x, 5)),
        (sp.UnsupportedError, "BLOCK is 64, not 32", lambda: add(x, x, 5, BLOCK=64)),
        (sp.UnsupportedError, "count is 2.5, not an integer", lambda: add(x, x, 2.5)),
        (sp.UnsupportedError, "count is missing", lambda: add(x, x)),
        (sp.UnsupportedError, "x is 4096, not a dense tensor", lambda: add(4096, x, 5)),
        (ValueError, "x on cuda:0 and bias on cpu", lambda: add(x, torch.zeros(1), 5)),
        (ValueError, "bias on cuda:1", lambda: add(x, floats(ordinal=1), 5)),
        (TypeError, "add has no argument block", lambda: add(x, x, 5, block=32)),
        (TypeError, "x both by position and by name", lambda: add(x, x, 5, x=x)),
        (TypeError, "but got 7 arguments", lambda: add(*[x] * 7)),
        (TypeError, "minus and plus both fit; pass SIGN", lambda: kernels.cast[(1,)](x)),
        (AttributeError, "there are add, cast, scalars", lambda: kernels.sub),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert len(driver.launches) == 1


def test_a_dtype_as_a_constant_and_as_a_default(driver, pack):
    cast = sp.load_kernels(pack).cast[(1,)]
    for arguments in ((1,), (-1, torch.float16), (1, torch.bfloat16), (1, "bf16")):
        cast(floats(), *arguments)
    assert [launch.threads for launch in driver.launches] == [32, 64, 128, 128]

"""The real launcher and the real pack, on a recording driver."""

import os
import struct
import threading

import pytest
import torch

import sgl_prebuilt as sp
from sgl_prebuilt.pack.reader import installed_pack
from sgl_prebuilt.pack.targets import TARGETS
from support import fake_tensors
from support.fake_driver import FIRST_CONTEXT
from support.fake_tensors import on_gpu
from support.op_samples import map_tensors, op_samples

pytestmark = pytest.mark.fake_driver
both_paths = pytest.mark.parametrize("use_table", [True, False], ids=["table", "attributes"])


def norm_operands(ordinal=0, rows=3, **options):
    tensors = torch.ones(rows, 4096).bfloat16(), torch.ones(4096).bfloat16()
    return [on_gpu(tensor, ordinal, **options) for tensor in tensors]


def float_bits(value):
    return struct.unpack("<I", struct.pack("<f", value))[0]


@both_paths
def test_what_reaches_the_driver(driver, use_table):
    x = on_gpu(torch.ones(3, 5000).bfloat16(), use_table=use_table)[:, 8:4104]
    out, weight = norm_operands(use_table=use_table)
    fake_tensors.streams[0] = 0x5EED
    sp.gemma_rmsnorm(x, weight, 0.25, out)
    (launch,) = driver.launches
    assert launch.symbol.startswith("_ZN6sglang7rmsnorm")
    assert (launch.grid, launch.threads, launch.stream, launch.pdl) == (
        (3, 1, 1),
        128,
        0x5EED,
        True,
    )
    pointers = [x.data_ptr(), out.data_ptr(), weight.data_ptr()]
    assert launch.params == [
        *pointers,
        3,
        1,
        5000,
        0,
        4096,
        0,
        4096,
        float_bits(0.25),
        float_bits(1),
        0,
    ]


@both_paths
def test_a_cached_plan_takes_new_addresses_streams_and_scalars(driver, use_table):
    x, weight = norm_operands(use_table=use_table)
    other, _ = norm_operands(use_table=use_table)
    sp.rmsnorm(x, weight, out=x)
    fake_tensors.streams[0] = 7
    driver.calls.clear()
    sp.rmsnorm(other, weight, out=other)
    sp.rmsnorm(other, weight, 1, other, enable_pdl=False)
    _, second, third = driver.launches
    assert (second.params[0], second.stream) == (other.data_ptr(), 7)
    assert (third.params[-3], third.pdl) == (float_bits(1), False)
    assert "cuLibraryLoadData" not in driver.calls and "cuKernelGetFunction" not in driver.calls


def test_a_repeated_signature_runs_no_python_and_the_cache_is_bounded(driver):
    from sgl_prebuilt.runtime import op

    planned, real = [], op.installed_device
    op.installed_device = lambda ordinal: planned.append(ordinal) or real(ordinal)
    x, weight = norm_operands()
    for eps in (1.0, 1.0, 2.0, 1.0):
        sp.rmsnorm(x, weight, eps, x)
    assert len(planned) == 2
    for eps in [*range(3, 1100), 1]:
        sp.rmsnorm(x, weight, float(eps), x)
    assert len(planned) == 1100


def test_a_misaligned_view_takes_the_general_variant_without_a_copy(driver):
    flat = on_gpu(torch.ones(4097).bfloat16())
    for view in (flat[:-1], flat[1:]):
        sp.silu_and_mul(view)
    aligned, general = driver.launches
    assert general.params[1] == aligned.params[1] + 2 == flat.data_ptr() + 2
    assert (aligned.params[2], general.params[2]) == (2048 // 8, 2048)  # vectors, or elements
    assert aligned.params[-2:] == [0, 0]  # Triton's hidden pointers


@pytest.mark.parametrize("target", installed_pack().manifest.targets)
def test_every_op_finds_its_variants_on_every_target(driver, target):
    driver.capabilities = [TARGETS[target].capability]
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for width in (64, 128, 18):
            for name, arguments in op_samples(dtype, width=width).items():
                if (name, target) == ("fp8_scaled_mm", "sm_80"):
                    with pytest.raises(sp.UnsupportedError, match="sm_80 has no FP8 instructions"):
                        sp.fp8_scaled_mm(*map_tensors(on_gpu, arguments))
                    continue
                if name == "fused_moe_4bit" and (dtype is torch.float32 or width % 8):
                    continue  # it refuses these
                launched = len(driver.launches)
                getattr(sp, name)(*map_tensors(on_gpu, arguments))
                assert len(driver.launches) > launched, name
    assert {launch.target for launch in driver.launches} == {target}
    assert {launch.pdl for launch in driver.launches} == {target != "sm_80"}


def test_zero_rows_and_wrong_arguments_launch_nothing(driver):
    for name, arguments in op_samples(rows=0).items():
        if not name.startswith("moe_align"):  # which still has a total of 0 to write
            getattr(sp, name)(*map_tensors(on_gpu, arguments))
    x, weight = norm_operands()
    with pytest.raises(ValueError, match=r"rmsnorm: weight must have shape \[hidden\], got \[8\]"):
        sp.rmsnorm(x, weight[:8])
    with pytest.raises(
        TypeError, match=r"weight must be torch\.bfloat16 like input, got torch\.float32"
    ):
        sp.rmsnorm(x, weight.float())
    with pytest.raises(
        ValueError, match="last dimension of input must be contiguous, got stride 2"
    ):
        sp.rmsnorm(x[:, ::2], weight[:2048])
    with pytest.raises(ValueError, match="out is written, so it must not be expanded"):
        sp.rmsnorm(x, weight, out=weight.expand(3, -1))
    assert driver.launches == []


def test_split_attention_shares_its_scratch_between_two_launches(driver):
    *others, table, lengths = op_samples()["paged_decode_attention"]
    sp.paged_decode_attention(*map_tensors(on_gpu, (*others, table.repeat(1, 8), lengths)))
    attention, merge = driver.launches
    out, parts, log_masses = attention.params[:3]
    assert merge.params[:3] == [out, parts, log_masses]
    assert log_masses - parts == (attention.grid[0] // 2 + 5) * 4 * 64 * 4 > 0


def test_sizes_past_32_bits_arrive_whole_or_are_refused(driver):
    x, weight = norm_operands()
    untouched = on_gpu(torch.empty(2**31 + 16, dtype=torch.bfloat16))  # never written, so no memory
    sp.rmsnorm(untouched.as_strided((2, 8), (2**31 + 8, 1)), weight[:8])
    assert driver.launches[0].params[5] == 2**31 + 8
    with pytest.raises(ValueError, match="width = 2147483664 does not fit in 32 bits"):
        sp.rmsnorm(untouched, untouched, out=untouched)
    with pytest.raises(ValueError, match=r"eps = 1e\+39 does not fit in float32"):
        sp.rmsnorm(x, weight, 1e39)
    with pytest.raises(
        ValueError, match="head_size = 18446744073709551616 does not fit in 64 bits"
    ):
        sp.rotary_embedding(on_gpu(torch.arange(3)), x, None, 2**64, x)
    assert len(driver.launches) == 1


def test_a_plan_must_name_exactly_the_parameters(driver):
    from sgl_prebuilt.runtime.device import LoadedVariant

    real = LoadedVariant.launch
    LoadedVariant.launch = lambda self, grid, eps, **given: real(self, grid, **given)
    with pytest.raises(TypeError, match="the plan does not give eps"):
        sp.rmsnorm(*norm_operands())
    LoadedVariant.launch = lambda self, grid, **given: real(self, grid, epsilon=1.0, **given)
    with pytest.raises(TypeError, match=r"has no parameters named \{'epsilon'\}"):
        sp.rmsnorm(*norm_operands())
    assert driver.launches == []


@both_paths
def test_a_device_that_is_not_current_and_a_new_thread(driver, use_table):
    driver.capabilities = [90, 90]
    driver.thread.contexts.append(FIRST_CONTEXT)
    fake_tensors.streams.update({0: 10, 1: 11})
    sp.rmsnorm(*norm_operands(1, use_table=use_table))
    assert driver.thread.contexts == [FIRST_CONTEXT]
    thread = threading.Thread(target=sp.rmsnorm, args=norm_operands(0, use_table=use_table))
    thread.start()
    thread.join()
    assert [(launch.device, launch.stream) for launch in driver.launches] == [(1, 11), (0, 10)]


def test_mixed_devices_are_refused(driver):
    driver.capabilities = [90, 90]
    x, _ = norm_operands(0)
    with pytest.raises(ValueError, match=r"rmsnorm: .*input on cuda:0 and weight on cuda:1"):
        sp.rmsnorm(x, norm_operands(1)[1])
    with pytest.raises(ValueError, match="input on cuda:0 and weight on cpu"):
        sp.rmsnorm(x, torch.ones(4096).bfloat16())
    assert driver.launches == []


def test_many_threads_at_first_load(driver):
    barrier = threading.Barrier(16)
    operands = [norm_operands(rows=rows) for rows in range(1, 17)]

    def call(x, weight):
        barrier.wait()
        sp.rmsnorm(x, weight)

    threads = [threading.Thread(target=call, args=pair) for pair in operands]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(launch.grid[0] for launch in driver.launches) == list(range(1, 17))
    assert driver.calls.count("cuLibraryLoadData") == 1


def test_import_then_fork_many_processes_that_launch(driver):
    sp.rmsnorm(torch.ones(2, 8), torch.ones(8))
    assert driver.calls == []
    children = []
    for _ in range(8):  # all at their first load at once
        if (child := os.fork()) == 0:
            try:
                sp.rmsnorm(*norm_operands())
            finally:
                os._exit(0 if len(driver.launches) == 1 else 1)
        children.append(child)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 8


def test_a_first_call_inside_capture(driver):
    driver.capturing = True
    sp.rmsnorm(*norm_operands())
    assert len(driver.launches) == 1 and driver.thread.capture_mode == 0


@pytest.mark.parametrize("call", ["cuLibraryLoadData", "cuKernelGetFunction", "cuLaunchKernelEx"])
def test_a_failing_call_is_reported_and_can_be_retried(driver, call):
    driver.failing[call] = 2
    with pytest.raises(sp.DriverError, match=rf"{call}\(.*rmsnorm.*CUDA_ERROR_OUT_OF_MEMORY"):
        sp.rmsnorm(*norm_operands())
    assert driver.thread.contexts == []
    driver.failing.clear()
    sp.rmsnorm(*norm_operands())
    assert len(driver.launches) == 1

import json

from sgl_prebuilt import _launcher
from sgl_prebuilt.cli import main
from sgl_prebuilt.pack.reader import installed_pack
from support.targets import skip_unless_built_for
from support.wheel_copy import WheelCopy


def test_every_kernel_and_its_constants_are_shown(capsys):
    assert main(["list"]) == 0
    text = capsys.readouterr().out
    assert all(f"\n{kernel} (" in text for kernel in installed_pack().manifest.kernels)
    assert "kMaxSplits: 64" in text and "fast_math: False" in text


def test_one_kernel_as_json(capsys):
    assert main(["list", "--kernel", "kv_store", "--json"]) == 0
    kernels = json.loads(capsys.readouterr().out)["kernels"]
    assert list(kernels) == ["kv_store"]
    assert kernels["kv_store"]["variants"]["bytes16"]["sm_90a"]["settings"]["kVec"] == 4


def test_an_unknown_kernel(capsys):
    assert main(["list", "--kernel", "nope"]) == 1
    assert "no kernel 'nope'; there are " in capsys.readouterr().err


def test_the_launchers_limits_are_shown(capsys):
    assert main(["list", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["launcher"]["max_dims"] == _launcher.MAX_DIMS


def test_a_wheel_against_another(wheel, tmp_path, capsys):
    def retune(unit):
        unit["variants"]["bf16"]["constants"]["kMaxSplits"] = 32
        unit["variants"]["fp16"]["options"]["fast_math"] = True
        del unit["variants"]["fp32"]
        unit["excluded"]["fp32"] = "too slow"

    copy = WheelCopy(wheel)
    copy.edit_unit("decode_attention_merge", "sm_90a", retune)
    copy.edit_manifest(lambda manifest: manifest["launcher"].update(max_plans=7))
    assert main(["list", "--against", str(wheel)]) == 0
    assert main(["list", str(copy.save(tmp_path)), "--against", str(wheel)]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "no difference",
        "launcher: max_plans: 1024 -> 7",
        "decode_attention_merge: kMaxSplits: 64 -> 32 (bf16 on sm_90a)",
        "decode_attention_merge: fast_math: False -> True (fp16 on sm_90a)",
        "decode_attention_merge: variant: shipped -> too slow (fp32 on sm_90a)",
    ]


def test_many_exclusions_with_one_reason_take_one_line(capsys):
    skip_unless_built_for(80)
    main(["list"])
    brief = capsys.readouterr().out
    main(["list", "--kernel", "hopper_moe_gemm"])
    assert capsys.readouterr().out.count("not for sm_80") == 16
    assert "not for sm_80: bf16_cluster1 and 15 more: it is written for Hopper" in brief

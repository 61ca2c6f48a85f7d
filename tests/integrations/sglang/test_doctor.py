import json
import subprocess
import sys

import pytest

from sgl_prebuilt import machine
from sgl_prebuilt.integrations.sglang import names, verdict
from support.sglang_engines import NEWEST, environment_for

DOCTOR = """
from support.sglang_on_cpu import stand_in_for_absent_packages
stand_in_for_absent_packages()
from sgl_prebuilt import cli, machine
machine.gpus = lambda: (machine.Gpu(0, "H100", 90, 132, 2**17),)
machine.require_driver = lambda _: None
cli.main(["doctor", "--json"])
"""


def test_the_newest_sglang_has_every_name():
    env = environment_for(NEWEST) | {"SGLPREBUILT_SGLANG": "on"}
    report = json.loads(subprocess.check_output([sys.executable, "-c", DOCTOR], env=env))
    assert report["sglang"] == {"version": NEWEST, "is_switched_on": True, "obstacles": []}


@pytest.mark.parametrize(
    ("variables", "capabilities", "said"),
    [
        ({}, [90], "is off; with SGLPREBUILT_SGLANG=1 it would apply"),
        ({"SGL_PREBUILT_SGLANG": " ON\r"}, [90], "the plugin applies"),
        ({"SGLPREBUILT_SGLANG": "yes"}, [90], "would not apply: SGLPREBUILT_SGLANG must be 1"),
        ({"SGLANG_PLUGINS": "other"}, [90], "would not apply: SGLANG_PLUGINS does not list"),
        ({"SGLANG_PLUGINS": "other, sgl_prebuilt"}, [90], "it would apply"),
        ({}, [80], "would not apply: the kernels are tuned for Hopper only"),
        ({}, [], "would not apply: there is no GPU"),
    ],
    ids=str,
)
def test_what_it_says(monkeypatch, variables, capabilities, said):
    gpus = tuple(machine.Gpu(0, "A GPU", capability, 1, 1) for capability in capabilities)
    monkeypatch.setattr(verdict.metadata, "version", lambda _: "9.9")
    monkeypatch.setattr(names, "why_unusable", lambda: None)
    monkeypatch.setattr(machine, "gpus", lambda: gpus)
    monkeypatch.setattr(machine, "require_driver", lambda _: None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert said in verdict.describe(verdict.examine())

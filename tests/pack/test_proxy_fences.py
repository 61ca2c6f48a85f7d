"""A stage that threads have read goes back to TMA only after a proxy fence.

Without one the results are nearly always right, so this reads the shipped machine code.
"""

import re

import pytest

from support.machine_code import hopper_code

pytestmark = pytest.mark.toolchain

_EVENTS = {"mma": r"\bHMMA", "stmatrix": "STSM", "load": r"LDS\.128"}
_EVENTS |= {"fence": r"FENCE\.VIEW\.ASYNC", "arrive": r"SYNCS\.ARRIVE"}


def events(kernel, variant):
    code = hopper_code(kernel, variant)
    pattern = "|".join(f"(?P<{name}>{text})" for name, text in _EVENTS.items())
    return " ".join(match.lastgroup for match in re.finditer(pattern, code))


@pytest.mark.parametrize(
    ("kernel", "variant", "use"),
    [
        ("hopper_linear_bf16_w8a16_16", "tokens8_split1_stages4", "mma"),
        ("hopper_linear_fp16_w8a16_32", "tokens32_split4_stages4", "mma"),
    ],
)
def test_a_fence_lies_between_the_last_load_of_a_stage_and_its_release(kernel, variant, use):
    stretches = [part.split() for part in events(kernel, variant).split("arrive")]
    using = [stretch for stretch in stretches if use in stretch and "load" in stretch]
    assert using
    for stretch in using:
        assert [event for event in stretch if event in ("load", "fence")][-1] == "fence", stretch

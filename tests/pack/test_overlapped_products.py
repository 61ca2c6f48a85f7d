"""ptxas waits after each wgmma if it cannot follow a kernel's registers, and does not warn."""

import re

import pytest

from support.machine_code import hopper_code

pytestmark = pytest.mark.toolchain


@pytest.mark.parametrize("kernel", ["hopper_gemm", "hopper_moe_gemm"])
@pytest.mark.parametrize("types", ["bf16", "bf16_fp8"])
def test_only_the_last_product_of_a_step_is_waited_for(kernel, types):
    products = re.findall(r"[HQ]GMMA.*", hopper_code(kernel, f"{types}_cluster1"))
    assert 0 < 4 * sum("gsb0" in product for product in products) <= len(products)

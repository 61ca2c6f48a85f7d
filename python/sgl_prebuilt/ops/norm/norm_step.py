"""An RMSNorm between two of a model's products, for the engine."""

from typing import NamedTuple

from torch import Tensor

from sgl_prebuilt.ops.norm.norm import normalise, plan_norm
from sgl_prebuilt.runtime.contract import FLOATS, Spec
from sgl_prebuilt.runtime.op import Operand, declare
from sgl_prebuilt.runtime.planner import Plan, Planner


def norm_between_products(
    input: Tensor, weight: Tensor, weight_offset: float, eps: float, out: Tensor, adds: bool
) -> None:
    """`rmsnorm` with the weights `weight + weight_offset`. If it `adds`, it adds that to `out`.

    The next kernel may start before those before this one have ended, to load its constant weights.
    """
    _norm_between_products(input, weight, weight_offset, eps, out, adds)


class _Call(NamedTuple):
    input: Operand
    weight: Operand
    weight_offset: float
    eps: float
    out: Operand
    adds: bool


def _plan(planner: Planner, call: _Call) -> Plan:
    operands = call.input, call.weight, call.eps, call.out
    form = "adding" if call.adds else "plain"
    return plan_norm(form, call.weight_offset, planner, *operands, None, starts_next=True)


def _reference(call: _Call) -> None:
    normed = normalise(call.input.float(), call.weight, call.weight_offset, call.eps)
    call.out.copy_(normed + call.out if call.adds else normed)


_norm_between_products = declare(
    norm_between_products,
    {
        "input": Spec(FLOATS, "tokens hidden"),
        "weight": Spec("input", "hidden"),
        "out": Spec("input", "tokens hidden", written=True),
    },
    arguments=_Call,
    plan=_plan,
    reference=_reference,
)

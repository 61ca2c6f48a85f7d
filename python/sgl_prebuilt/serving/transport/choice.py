"""Chooses the feature transport.

`serve` runs on one node, so it never reaches the branches for `Machine.nodes > 1`. They are kept,
and tested, as the rule for several nodes: `cuda_vmm` if NVLink joins them, an IMEX channel exists
and the model's class sets `supports_cuda_vmm_feature_transport`, and otherwise `cpu`.
"""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

TRANSPORTS = ("cuda_ipc", "cuda_vmm", "cpu")
IMEX_CHANNEL = Path("/dev/nvidia-caps-imex-channels/channel0")


class Machine(NamedTuple):
    #: Why GPU memory cannot be shared at all, if it cannot.
    obstacle: str = ""
    nodes: int = 1
    #: Multi-node only: whether NVLink joins the nodes (MNNVL), and whether an IMEX channel exists.
    mnnvl: bool = False
    imex: bool = False


class TransportChoice(NamedTuple):
    transport: str
    reason: str
    #: Multi-node only: cuda_vmm must share a fabric handle, since file descriptors are local.
    fabric: bool = False


def choose_transport(requested: str, model_class: type | None, machine: Machine) -> TransportChoice:
    """`model_class` is that of the model's vision tower, and None for a text-only model."""
    if requested not in ("auto", *TRANSPORTS):
        raise ValueError(
            f"the transport must be auto, {' or '.join(TRANSPORTS)}, got {requested!r}"
        )
    across = machine.nodes > 1
    if requested != "auto":
        if requested != "cpu" and (obstacle := _why_not(requested, model_class, machine)):
            raise ValueError(f"the feature transport {requested} cannot work: {obstacle}")
        return TransportChoice(requested, "it was asked for", across and requested == "cuda_vmm")
    transport = "cuda_vmm" if across else "cuda_ipc"
    if obstacle := _why_not(transport, model_class, machine):
        return TransportChoice("cpu", obstacle)
    return TransportChoice(
        transport, "the nodes share NVLink" if across else "all the workers are on one node", across
    )


def _why_not(transport: str, model_class: type | None, machine: Machine) -> str:
    if model_class is None:
        return "the model takes no images"
    if machine.obstacle or machine.nodes == 1:
        return machine.obstacle
    # The rest is the multi-node rule.
    if transport == "cuda_ipc":
        return "it does not reach other nodes"
    if not machine.mnnvl:
        return "the nodes have no NVLink between them, as a GB200 or GB300 has"
    if not machine.imex:
        return f"{IMEX_CHANNEL} is missing"
    if not getattr(model_class, "supports_cuda_vmm_feature_transport", False):
        return f"{model_class.__name__} does not set supports_cuda_vmm_feature_transport"
    return ""


def describe_machine(source: torch.device, readers: list[torch.device], nodes: int = 1) -> Machine:
    if source.type != "cuda":
        return Machine("the model does not run on a GPU", nodes)
    if not (find_spec("cuda") and find_spec("cuda.bindings")):
        return Machine("cuda-bindings is missing: pip install 'sgl-prebuilt[vision]'", nodes)
    for reader in readers:
        if reader != source and not torch.cuda.can_device_access_peer(reader, source):
            return Machine(f"{reader} cannot read the memory of {source}", nodes)
    name = torch.cuda.get_device_name(source)
    return Machine("", nodes, "GB200" in name or "GB300" in name, IMEX_CHANNEL.exists())

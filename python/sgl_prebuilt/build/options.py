"""What a build is for: the flavour, the targets and the Triton.

Each comes from an argument, or else from the environment, or else from the flavour matrix.
"""

import platform
import re
import sys
from collections.abc import Collection
from dataclasses import dataclass

from sgl_prebuilt._shared.settings import setting
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.flavours import Flavour, Matrix
from sgl_prebuilt.pack.targets import TARGETS, Target, best_target

#: In place of a list of targets: those of the GPUs in a recording, or the flavour's too.
RECORDED, ALL = "recorded", "all"


@dataclass(frozen=True)
class BuildOptions:
    matrix: Matrix
    flavour: Flavour
    targets: list[Target]
    triton: str


def read_options(
    matrix: Matrix,
    cuda: str | None = None,
    archs: str | None = None,
    triton: str | None = None,
    gpus: Collection[int] = (),
) -> BuildOptions:
    """`gpus` are the capabilities that a recording was made on."""
    cuda = cuda or setting("SGL_PREBUILT_CUDA") or matrix.default
    archs = archs or setting("SGL_PREBUILT_ARCHS") or ""
    triton = triton or setting("SGL_PREBUILT_TRITON") or matrix.triton
    if cuda not in matrix.flavours:
        raise BuildError(f"there is no flavour {cuda!r}; choose from {', '.join(matrix.flavours)}")
    flavour = matrix.flavours[cuda]
    return BuildOptions(matrix, flavour, select_targets(flavour, archs, gpus), triton)


def select_targets(flavour: Flavour, archs: str = "", gpus: Collection[int] = ()) -> list[Target]:
    """The targets that `archs` ("80,90a") names, or else the flavour's and those of `gpus`."""
    possible = flavour.possible_targets
    if archs == RECORDED:
        best = (best_target(gpu, possible) for gpu in gpus)
        archs = ",".join(target.name for target in best if target)
    elif archs == ALL:
        archs = ""
    wanted = {f"sm_{arch.removeprefix('sm_')}" for arch in re.findall(r"[^,;\s]+", archs)}
    if unknown := wanted.difference(possible):
        raise BuildError(
            f"{flavour.name} has no target {', '.join(sorted(unknown))}; "
            f"it has {', '.join(possible)}"
        )
    if not wanted:
        wanted = {*flavour.local_targets, *(n for n in possible if TARGETS[n].capability in gpus)}
    if not wanted:
        raise BuildError(f"{flavour.name} has no default targets on {platform.machine()}")
    targets = [TARGETS[name] for name in possible if name in wanted]
    for gpu in sorted(set(gpus) - {target.capability for target in targets}):
        print(f"warning: {_why_not_built(gpu, flavour)}", file=sys.stderr)
    return targets


def _why_not_built(gpu: int, flavour: Flavour) -> str:
    own = next((target for target in TARGETS.values() if target.capability == gpu), None)
    if own is None:
        cause = "this release has no target for it"
    elif own.name in flavour.possible_targets:
        cause = f"--archs leaves out {own.name}"
    else:
        cause = "it needs a flavour of CUDA {}.{} or later (--cuda)".format(*own.first_cuda)
    return f"the wheel gets no code of its own for the recorded GPU sm_{gpu}, because {cause}"

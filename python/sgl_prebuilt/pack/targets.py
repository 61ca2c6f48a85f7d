"""GPU architectures, and which of them a cubin serves."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    capability: int
    #: Bytes of shared memory that a block may use on every chip that this target serves.
    max_shared: int
    #: That limit on the chip that the target is named after, if it is higher there.
    own_chip_shared: int = 0
    #: The first CUDA release that compiles for it.
    first_cuda: tuple[int, int] = (12, 0)

    @property
    def exact(self) -> bool:
        """Whether the code may use instructions that only this compute capability has."""
        return self.name.endswith("a")

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_pdl(self) -> bool:
        return self.capability >= 90

    @property
    def shared_limit(self) -> int:
        """No chip can run code for this target that needs more shared memory than this."""
        return max(self.max_shared, self.own_chip_shared)

    def serves(self, capability: int) -> bool:
        if self.exact:
            return capability == self.capability
        return capability // 10 == self.capability // 10 and capability >= self.capability


TARGETS = {
    target.name: target
    for target in (
        Target("sm_75", 75, 65_536),
        Target("sm_80", 80, 101_376, own_chip_shared=166_912),
        Target("sm_86", 86, 101_376),
        Target("sm_87", 87, 101_376, own_chip_shared=166_912),
        Target("sm_89", 89, 101_376),
        Target("sm_90a", 90, 232_448),
        Target("sm_100a", 100, 232_448, first_cuda=(12, 8)),
        Target("sm_103a", 103, 232_448, first_cuda=(12, 9)),
        Target("sm_110a", 110, 232_448, first_cuda=(13, 0)),
        Target("sm_120a", 120, 101_376, first_cuda=(12, 8)),
        Target("sm_121a", 121, 101_376, first_cuda=(12, 9)),
    )
}


def best_target(capability: int, shipped: Iterable[str]) -> Target | None:
    """The most specific of the shipped targets that runs on a device, if any does."""
    known = (TARGETS[name] for name in shipped if name in TARGETS)
    serving = (target for target in known if target.serves(capability))
    return max(serving, key=lambda target: (target.capability, target.exact), default=None)

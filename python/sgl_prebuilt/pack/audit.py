"""Checks a whole pack against its own cubins. The build runs this before it publishes one."""

from collections import defaultdict

from sgl_prebuilt.errors import PackError
from sgl_prebuilt.pack.cubin import Cubin, disagreements, parse_cubin
from sgl_prebuilt.pack.flavours import cuda_release
from sgl_prebuilt.pack.manifest import Entry
from sgl_prebuilt.pack.reader import Pack
from sgl_prebuilt.pack.targets import TARGETS, Target


def audit_pack(pack: Pack) -> list[str]:
    """Everything that is wrong with the pack. A file that fails its digest raises PackError."""
    problems = []
    declared: dict[str, dict[str, set[str]]] = defaultdict(dict)
    cubins: dict[tuple[str, str], Cubin | str] = {}
    cuda = cuda_release(pack.manifest.flavour)
    for kernel, target, unit in pack.units():
        if target not in TARGETS:
            raise PackError(f"{pack} has code for {target}, which this release does not know")
        declared[kernel][target] = {*unit.variants, *unit.excluded}
        for variant, entry in unit.variants.items():
            key = entry.cubin, entry.sha256
            if key not in cubins:
                cubins[key] = _parsed(pack, entry)
            found = _entry_problems(entry, cubins[key], TARGETS[target], cuda)
            problems += [f"{kernel}/{variant} for {target}: {problem}" for problem in found]
    for kernel, names in declared.items():
        problems += holes(kernel, names)
    # Artifacts were compiled by the recorded program's own tools.
    return (_compiler_problems(pack) if cubins else []) + problems


def _compiler_problems(pack: Pack) -> list[str]:
    flavour, compilers = pack.manifest.flavour, pack.manifest.compilers
    return [
        f"the flavour is {flavour}, but {tool} is {compilers.get(tool, '')!r}"
        for tool in ("nvcc", "ptxas")
        if not compilers.get(tool, "").startswith(f"{cuda_release(flavour)}.")
    ]


def _parsed(pack: Pack, entry: Entry) -> Cubin | str:
    """The parsed cubin, or the reason why it cannot be parsed."""
    try:
        return parse_cubin(pack.cubin(entry))
    except (ValueError, TypeError) as error:
        return str(error)


def _entry_problems(entry: Entry, cubin: Cubin | str, target: Target, cuda: str) -> list[str]:
    if isinstance(cubin, str):
        return [f"{entry.cubin}: {cubin}"]
    try:
        return disagreements(entry, cubin, target, cuda)
    except (ValueError, TypeError) as error:  # a field of the wrong type
        return [f"{entry.cubin}: {error}"]


def holes(kernel: str, names_by_target: dict[str, set[str]]) -> list[str]:
    """Variants that some target has, and that another neither has nor excludes."""
    everywhere = set().union(*names_by_target.values())
    return [
        f"{kernel}/{variant} is missing for {target}: declare it there, or exclude it with a reason"
        for target, names in names_by_target.items()
        for variant in sorted(everywhere - names)
    ]

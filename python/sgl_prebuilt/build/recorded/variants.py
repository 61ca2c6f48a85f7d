"""A recorded kernel's variants: those that were launched, and general ones for other sizes."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice

from sgl_prebuilt.build.declarations import Excluded, Expression, RecordedVariant
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.targets import Target
from sgl_prebuilt.recording.kernels.general import LISTED_OPTIONS, General, Vary, general_variants
from sgl_prebuilt.recording.kernels.guesses import guesses
from sgl_prebuilt.recording.kernels.section import RecordedFunction, TritonSection
from sgl_prebuilt.recording.kernels.usage import usage_of

MAX_ADDED_VARIANTS = 512
#: For a kernel with no `--vary`: how many variants are guessed, from at most how many tries.
_MAX_GUESSED, _MAX_TRIES = 64, 20_000
_VARY = re.compile(r"(?P<kernel>\w+)\.(?P<name>\w+)(=(?P<values>-?\d{1,10}(,-?\d{1,10})*))?")


def read_vary(options: Sequence[str], section: TritonSection) -> dict[str, Vary]:
    """What `--vary` asks of each kernel, by the name of its source."""
    found: dict[str, dict[str, list[int] | None]] = {name: {} for name in section.kernels}
    for option in options:
        if not (match := _VARY.fullmatch(option.replace(" ", ""))):
            raise BuildError(f"cannot read --vary {option}: write KERNEL.NAME or KERNEL.NAME=16,32")
        name, values = match["name"], match["values"]
        kernels = {s: k for s, k in section.kernels.items() if k.function == match["kernel"]}
        if not kernels:
            known = ", ".join(sorted({kernel.function for kernel in section.kernels.values()}))
            raise BuildError(f"--vary {option}: there is no such kernel; there are {known}")
        having = {source: _variable(section, source) for source in kernels}
        if not any(name in names for names in having.values()):
            known = ", ".join(sorted(set().union(*having.values())))
            raise BuildError(
                f"--vary {option}: the kernel's integer constexprs and options are {known}"
            )
        if name in LISTED_OPTIONS and not values:
            raise BuildError(f"--vary {option}: give it values, as in {option}=2,4,8")
        if name == "num_warps" and any(int(v).bit_count() != 1 for v in values.split(",")):
            raise BuildError(f"--vary {option}: each value must be a power of two")
        for source in (source for source, names in having.items() if name in names):
            earlier = found[source].get(name) or []
            listed = [*earlier, *map(int, values.split(","))] if values else None
            found[source][name] = listed and sorted(set(listed))
    return dict(found)


def all_variants(section: TritonSection, source: str, vary: Vary | None) -> dict[str, General]:
    """By name. With no `vary` at all, only the recorded ones."""
    kernel = section.kernels[source]
    variants = {name: General(launch, []) for name, launch in kernel.variants.items()}
    if vary is None or not _has_servable(kernel):
        return variants
    usage = usage_of(section.sources, source)
    for general in general_variants(kernel, usage, vary):
        known = variants.setdefault(general.launch.name, general)
        variants[general.launch.name] = known._replace(launch=known.launch.joined(general.launch))
        if len(variants) > len(kernel.variants) + MAX_ADDED_VARIANTS:
            raise BuildError(
                f"{kernel.function} would get more than {MAX_ADDED_VARIANTS} general variants, "
                "which is the limit. Shorten any lists of values given to --vary, prune the "
                "recording, or build with --exact"
            )
    limit = len(variants) + _MAX_GUESSED
    likely = () if vary else guesses(kernel, usage)
    guessed = (each for guess in likely for each in general_variants(kernel, usage, guess, True))
    for general in islice(guessed, _MAX_TRIES):
        variants.setdefault(general.launch.name, general)
        if len(variants) == limit:
            break
    return variants


def for_target(
    variants: Mapping[str, General], left_out: Collection[str], target: Target
) -> Iterator[RecordedVariant | Excluded]:
    for name, (launch, varied, is_guess) in variants.items():
        if name in left_out:
            yield Excluded(name, "it was left out of the build")
        elif launch.unsupported:
            yield Excluded(name, f"it needs {launch.unsupported}, which a pack cannot provide")
        elif launch.options.get("num_ctas", 1) > 1 and target.capability < 90:
            yield Excluded(name, f"{target.name} has no thread block clusters")
        else:
            options = dict(launch.options)
            assumed = {f: getattr(launch, f) for f in ("signature", "constants", "options")}
            yield RecordedVariant(
                name,
                launch.signature,
                {
                    argument: Expression(value["expression"]) if isinstance(value, dict) else value
                    for argument, value in launch.constants.items()
                },
                threads=32 * options.pop("num_warps"),
                stages=options.pop("num_stages"),
                pdl=options.pop("launch_pdl", False) and target.has_pdl,
                extern_libs=options.pop("extern_libs", {}),
                environment=options.pop("environment", {}),
                cluster=(options.pop("num_ctas", 1),),
                cooperative=options.pop("launch_cooperative_grid", False),
                tuples=options.pop("tuples", {}),
                options=options,  # what the fields above have left
                gpus=launch.gpus,
                symbol=launch.symbol,
                varied=varied,
                is_guess=is_guess,
                serves=assumed | ({"varied": varied} if varied else {}),
            )


def _has_servable(kernel: RecordedFunction) -> bool:
    return any(not launch.unsupported for launch in kernel.variants.values())


def _variable(section: TritonSection, source: str) -> set[str]:
    kernel = section.kernels[source]
    if not _has_servable(kernel):
        return set()
    constants = (item for launch in kernel.variants.values() for item in launch.constants.items())
    integers = {name for name, value in constants if type(value) is int}
    return integers & usage_of(section.sources, source).constexprs | set(LISTED_OPTIONS)

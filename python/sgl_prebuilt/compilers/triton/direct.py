"""Records and serves `triton.compile`, where it looks for a kernel in its cache.

A served kernel is put into that cache just before, since Inductor reads cubins from there too.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from triton.compiler import compiler

from sgl_prebuilt._shared.privacy import holds_home
from sgl_prebuilt.capture import held, nesting
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.capture.requests import Made, Request
from sgl_prebuilt.compilers.triton.cache import KIND, ensure_writable
from sgl_prebuilt.compilers.triton.requests import INDUCTOR, chosen_ptxas, describe, ptxas_in_use
from sgl_prebuilt.errors import RecordingError
from sgl_prebuilt.recording.artifacts.compiled_kernels import PTXAS, served_metadata, with_files
from sgl_prebuilt.recording.artifacts.shipped import Shipped

#: On a source: its request or what served it, until the end of its compilation.
_PENDING = "_sgl_prebuilt_request"
#: On a source: the parent of its launcher's stub, which is compiled at its first launch.
_PARENT = "_sgl_prebuilt_parent"


def _cache_key(
    original: Callable[..., str], source: Any, backend: Any, options: Any, env_vars: Any
) -> str:
    ensure_writable()
    if nesting.absorbed(KIND):
        setattr(source, _PARENT, nesting.current())
        return original(source, backend, options, env_vars)

    def load(found: Shipped) -> str:
        setattr(source, _PENDING, found if request.origin == INDUCTOR else None)
        return _put_in_cache(found, options, env_vars)

    request = describe(source, backend, options, env_vars)
    request = _with_ptxas(request, chosen_ptxas if broker.context.serving else ptxas_in_use)
    if key := broker.look_up(request, load, _candidates(request)):
        return key
    setattr(source, _PENDING, _with_ptxas(request, ptxas_in_use) if broker.recording else None)
    setattr(source, _PARENT, broker.compiling(request))
    key = original(source, backend, options, env_vars)
    # Ours covers more, so a kernel that the program has changed as it ran is compiled again.
    return f"{key}-{request.key}" if broker.recording and request.origin != INDUCTOR else key


def _compiled(original: Callable[..., None], kernel: Any, src: Any, *args: Any, **kw: Any) -> None:
    original(kernel, src, *args, **kw)
    pending = getattr(src, "__dict__", {}).pop(_PENDING, None)
    if not pending or not broker.recording:
        return
    paths = {name: Path(path) for name, path in kernel.metadata_group.items()}
    hold = partial(held.hold, KIND, next(iter(paths.values())).parent.name)
    if isinstance(pending, Shipped):
        hold(Made(pending.artifact, pending.contents()), was_served=True)
    elif pending.obstacle:
        broker.keep(pending.refused(pending.obstacle), KIND)
    elif pending.origin == INDUCTOR:
        needed = {name: path for name, path in paths.items() if name.endswith((".json", ".cubin"))}
        hold(_made(pending, needed), was_served=False)
    else:  # with every stage of the code, which the program may read in `kernel.asm`
        broker.keep(_made(pending, paths), KIND)


def _load_on_the_gpu(original: Callable[..., None], kernel: Any) -> None:
    if not (parent := getattr(kernel.src, _PARENT, None)):
        return original(kernel)
    if parent.missed and broker.context.serving and not broker.context.has_compiler("CC"):
        from sgl_prebuilt.compilers.triton import stubless  # which needs torch

        return None if kernel._run else stubless.load(kernel)
    with parent:
        return original(kernel)


def _generator(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Triton writes each source's path into the debug information of what it makes."""
    if kwargs.get("file_name") and not nesting.absorbed(KIND):
        kwargs["file_name"] = Path(kwargs["file_name"]).name
    original(*args, **kwargs)


_COMPILER = "triton.compiler.compiler"
PATCHES = [
    Patch(_COMPILER, "get_cache_key", around(_cache_key), ["src", "env_vars"]),
    Patch(_COMPILER, "get_cache_manager"),
    Patch(_COMPILER, "CompiledKernel.__init__", around(_compiled), ["src"]),
    Patch(_COMPILER, "CompiledKernel._init_handles", around(_load_on_the_gpu)),
    Patch(
        "triton.compiler.code_generator",
        "CodeGenerator.__init__",
        around(_generator),
        ["file_name"],
        when=lambda: broker.recording,
    ),
]


def _with_ptxas(request: Request, release_for: Callable[[int], str]) -> Request:
    release = "" if request.obstacle else release_for(request.gpus[0])
    return replace(request, facts={**request.facts, PTXAS: release}) if release else request


def _candidates(request: Request) -> list[Shipped]:
    same = broker.find(request)
    if not broker.context.serving:  # those of format 2 have the paths of their sources
        same = [found for found in same if not _has_paths(found)]
    wanted = request.facts.get(PTXAS)
    if not wanted and len(same) > 1:
        usual = ptxas_in_use(request.gpus[0])
        same = sorted(same, key=lambda found: found.artifact.inputs.get(PTXAS) != usual)
    return [found for found in same if wanted in (None, found.artifact.inputs.get(PTXAS))]


def _made(request: Request, paths: Mapping[str, Path]) -> Made:
    files = {name: path.read_bytes() for name, path in paths.items()}
    return Made(*with_files(request.made({}).artifact, files))


def _has_paths(found: Shipped) -> bool:
    return any(b"/torchinductor_" in data or holds_home(data) for data in found.contents())


def _put_in_cache(found: Shipped, options: Any, variables: Mapping[str, str]) -> str:
    """Returns its key there, which is one that no compilation has."""
    key = f"sgl-prebuilt-{sorted(found.artifact.files.items())}"
    files = {name: found.read(name) for name in found.artifact.files}
    metadata = next(name for name in files if name.endswith(".json"))
    files[metadata] = served_metadata(files[metadata], vars(options), variables)
    try:
        cache = compiler.get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
        # A lasting cache may have been damaged, or copied from another folder.
        group = {name: cache.get_file(name) for name in files}
        present = {name: Path(path).read_bytes() for name, path in group.items() if path}
        if present != files or cache.get_group(metadata) != group:
            cache.put_group(metadata, {name: cache.put(data, name) for name, data in files.items()})
    except OSError as error:
        raise RecordingError(
            f"{found.artifact.name} is served through Triton's cache, so TRITON_CACHE_DIR must be "
            f"a folder that can be written: {error}"
        ) from None
    return key

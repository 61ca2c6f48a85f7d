"""Compiles a recording's native modules again, so that they load on any manylinux_2_28 system."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from sgl_prebuilt.build.options import BuildOptions
from sgl_prebuilt.build.rebuild_inputs import find_packages, lay_out
from sgl_prebuilt.build.rebuild_toolchain import Toolchain
from sgl_prebuilt.build.toolchain import run_tool
from sgl_prebuilt.build.workspace import workspace
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.artifacts import Artifact
from sgl_prebuilt.pack.manifest import digest
from sgl_prebuilt.recording.artifacts.section import ArtifactSection, artifact_sections
from sgl_prebuilt.recording.lockfile import Recording


def rebuild(recording: Recording, options: BuildOptions) -> Recording:
    """The same recording, with new files for each artifact that has a recipe."""
    sections = artifact_sections(recording)
    listed = [(kind, a) for kind, section in sections.items() for a in section.artifacts.values()]
    for _, artifact in listed:
        if not artifact.recipe and any(name.endswith(".so") for name in artifact.files):
            print(
                f"kept as it was recorded, for lack of a recipe: {artifact.name}", file=sys.stderr
            )
    if not (jobs := [(kind, artifact) for kind, artifact in listed if artifact.recipe]):
        raise BuildError(
            "--rebuild is for native modules, and the recording has none with a recipe"
        )
    # Before anything is fetched or compiled, which takes minutes.
    sites = find_packages([(artifact, sections[kind]) for kind, artifact in jobs])
    cores = len(os.sched_getaffinity(0))
    with workspace() as folder:
        toolchain = Toolchain(options, [(a, sections[kind]) for kind, a in jobs], folder)

        def compile_one(number: int) -> ArtifactSection:
            kind, artifact = jobs[number]
            start, root = time.monotonic(), folder / str(number)
            lay_out(artifact, sections[kind], sites, root)
            rebuilt = _compile(artifact, sections[kind], toolchain, root)
            seconds = time.monotonic() - start
            print(f"[{number + 1}/{len(jobs)}] {artifact.name}, {seconds:.1f} s", file=sys.stderr)
            return rebuilt

        pool = ThreadPoolExecutor(int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or cores))
        try:
            rebuilt = list(pool.map(compile_one, range(len(jobs))))
        finally:
            pool.shutdown(cancel_futures=True)
    return recording | {
        kind: ArtifactSection.merged(
            [section, *(new for (of, _), new in zip(jobs, rebuilt, strict=True) if of == kind)]
        )
        for kind, section in sections.items()
    }


def _compile(
    artifact: Artifact, section: ArtifactSection, toolchain: Toolchain, root: Path
) -> ArtifactSection:
    assert artifact.recipe
    for role, *words in artifact.recipe.steps:
        command = toolchain.command(artifact, role, words, root)
        doing = f"rebuilding {artifact.name}"
        run_tool(command, doing, cwd=root / "build", env=toolchain.environment)
    made = {name: (root / path).read_bytes() for name, path in artifact.recipe.outputs.items()}
    new = replace(artifact, files=artifact.files | {name: digest(made[name]) for name in made})
    kept = map(section.read, new.contents() & artifact.contents())
    return ArtifactSection.of(new, [*made.values(), *kept])

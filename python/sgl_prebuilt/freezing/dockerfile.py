"""Writes the Dockerfile of an image that has no toolkit and no gcc, and does not run as root."""

import json
import sys
import textwrap
from collections.abc import Collection, Mapping, Sequence

from sgl_prebuilt.freezing.program import HOME
from sgl_prebuilt.freezing.requirements import PACKAGES

#: The folder with the program's own files, and the pattern of the recording's wheel.
APP, WHEEL = "app", "recorded_kernels-*.whl"
#: Debian's packages for the libraries that these link to, and a slim image lacks.
_LIBRARIES = {
    **dict.fromkeys(("sglang-kernel", "sgl-kernel"), "libnuma1"),
    "opencv-python": "libgl1 libglib2.0-0",
}
_PIP = "python3 -m pip --python /opt/venv/bin/python install --no-cache-dir --no-deps"


def dockerfile(
    command: Sequence[str],
    variables: Mapping[str, str],
    packages: Collection[str],
    unused: Sequence[str],
    port: int | None,
    has_sources: bool,
) -> str:
    python = "{}.{}".format(*sys.version_info)
    libraries = " ".join(sorted({_LIBRARIES[name] for name in packages if name in _LIBRARIES}))
    removed = textwrap.wrap(" ".join(unused), 88, break_long_words=False, break_on_hyphens=False)
    lines = [
        "# Written by `sgl-prebuilt freeze`. If you edit it, later ones go to Dockerfile.new.",
        f"# BASE needs Python {python} with pip, and a glibc as new as the wheel's tag says.",
        f"ARG BASE=python:{python}-slim",
        "FROM ${BASE}",
        libraries
        and f"RUN apt-get update && apt-get install -y --no-install-recommends {libraries} \\\n"
        "    && rm -r /var/lib/apt/lists",
        "# For a private index, build with --secret id=pip,src=pip.conf.",
        "RUN --mount=type=secret,id=pip,target=/etc/pip.conf \\",
        "    --mount=type=bind,source=requirements.txt,target=/frozen/requirements.txt \\",
        f"    --mount=type=bind,source={PACKAGES},target=/frozen/{PACKAGES} \\",
        "    python3 -m venv --without-pip /opt/venv && cd /frozen \\",
        f"    && {_PIP} -r requirements.txt \\",
        " \\\n       ".join(
            [f"    && cd /opt/venv/lib/python{python}/site-packages && rm -rf", *removed]
        ),
        f"RUN --mount=type=bind,target=/frozen {_PIP} /frozen/{WHEEL} \\",
        f"    && mkdir {HOME} && chown 10001:10001 {HOME}",
        has_sources and f"COPY --chown=10001:10001 {APP} {HOME}",
        f"WORKDIR {HOME}",
        "# torch needs USER if the user has no entry in /etc/passwd.",
        "ENV PATH=/opt/venv/bin:$PATH HOME=/tmp USER=app SGLPREBUILT=on \\",
        "    NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility",
        *(f"ENV {name}={_quoted(value)}" for name, value in variables.items()),
        "USER 10001:10001",
        "RUN sgl-prebuilt verify",
        port and f"EXPOSE {port}",
        f"ENTRYPOINT {json.dumps(list(command))}",
    ]
    return "".join(f"{line}\n" for line in lines if line)


def ignored() -> str:
    """The recording, which has source code that no image needs, stays out of the build."""
    return "".join(
        f"{line}\n"
        for line in ("*", *(f"!{n}" for n in ("requirements.txt", PACKAGES, APP, WHEEL)))
    )


def _quoted(value: str) -> str:
    if not value.isprintable():
        raise ValueError(f"a Dockerfile cannot give a variable the value {value!r}")
    return '"' + "".join(f"\\{c}" if c in '"$\\' else c for c in value) + '"'

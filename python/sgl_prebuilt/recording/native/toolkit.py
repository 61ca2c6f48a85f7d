"""A CUDA toolkit, host compilers and ninja, in a scratch folder, that are all one stand-in."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

from sgl_prebuilt.errors import RecordingError

STAND_IN = Path(__file__).parent / "bin" / "stand-in"
#: The Python that runs the stand-in.
PYTHON = "SGLPREBUILT_PYTHON"
_VARIABLE = "SGLPREBUILT_TOOLS"
#: CC and CXX get bare names, since libraries put their values into cache keys.
_CC, _CXX = "sgl-prebuilt-gcc", "sgl-prebuilt-g++"
#: The role of each stand-in, by its path in the toolkit. The folder `tools` goes on PATH.
ROLES = {
    "bin/nvcc": "nvcc",
    "tools/nvcc": "nvcc",
    "tools/ninja": "ninja",
    **{f"tools/{name}": "cc" for name in ("cc", "gcc", _CC)},
    **{f"tools/{name}": "c++" for name in ("c++", "g++", _CXX)},
}


@dataclass(frozen=True)
class RealTools:
    """What this machine has, and the program would have run."""

    #: By the stand-in's path in the toolkit.
    commands: dict[str, list[str]]
    cuda_home: str

    @classmethod
    def of_this_machine(cls) -> "RealTools":
        if inherited := os.environ.get(_VARIABLE):  # by now, PATH leads to the stand-ins
            return cls(**json.loads(inherited))
        on_path = shutil.which("nvcc")
        # The order in which torch, tvm-ffi, FlashInfer, SGLang and DeepGEMM all look.
        home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
        home = home or (str(Path(on_path).parent.parent) if on_path else "/usr/local/cuda")
        wanted = {path: [Path(path).name] for path in ROLES} | {
            "bin/nvcc": [f"{home}/bin/nvcc"],
            f"tools/{_CC}": shlex.split(os.environ.get("CC", "")) or _first_of("gcc", "cc"),
            f"tools/{_CXX}": shlex.split(os.environ.get("CXX", "")) or _first_of("c++", "g++"),
        }
        found = {path: (shutil.which(words[0]), words[1:]) for path, words in wanted.items()}
        commands = {p: [str(Path(at).absolute()), *rest] for p, (at, rest) in found.items() if at}
        return cls(commands, str(Path(home).absolute()))

    def by_role(self) -> dict[str, list[str]]:
        """Where a role has several, the one that libraries prefer."""
        preferred = "tools/ninja", "bin/nvcc", f"tools/{_CC}", f"tools/{_CXX}"
        return {ROLES[path]: self.commands[path] for path in preferred if path in self.commands}


def install(folder: Path, answered: Collection[str]) -> dict[str, str]:
    """Stands in for each tool that this machine has, or whose role is in `answered`.

    Returns the variables that lead a program to them. They are links, so the folder may be noexec.
    """
    if not os.access(STAND_IN, os.X_OK):
        raise RecordingError(
            f"{STAND_IN} is not executable. Reinstall sgl-prebuilt with pip or uv."
        )
    real = RealTools.of_this_machine()
    paths = [path for path, role in ROLES.items() if path in real.commands or role in answered]
    for name in ("bin", "tools"):
        (folder / name).mkdir(parents=True)
    for path in paths:
        (folder / path).symlink_to(STAND_IN)
    variables = {
        _VARIABLE: json.dumps(asdict(real)),
        PYTHON: sys.executable,
        "PATH": os.pathsep.join([str(folder / "tools"), *os.get_exec_path()]),
    }
    variables |= {v: name for v, name in (("CC", _CC), ("CXX", _CXX)) if f"tools/{name}" in paths}
    if "bin/nvcc" in paths:
        variables["CUDA_HOME"] = str(folder)
    home = Path(real.cuda_home)
    for entry in (*home.glob("*"), *home.glob("bin/*")):
        if not os.path.lexists(link := folder / entry.relative_to(home)):
            link.symlink_to(entry)
    return variables


def _first_of(*names: str) -> list[str]:
    return [next(filter(shutil.which, names), names[0])]

"""Says which extra brings a package that is missing, or a torch that is new enough."""

from importlib import import_module
from importlib.util import find_spec

from sgl_prebuilt._shared.releases import release_of

OLDEST_TORCH = "2.8"


def require_extra(extra: str, *packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise ModuleNotFoundError(_advice(extra, package), name=package)


def require_torch(extra: str) -> None:
    """Imports it. The wheel does not depend on torch, so no installer has checked its version."""
    try:
        torch = import_module("torch")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        found = ""
    else:
        if is_new_enough_torch(torch.__version__):
            return
        found = f", and this is {torch.__version__}"
    advice = _advice(extra, f"torch {OLDEST_TORCH} or newer{found}")
    raise ModuleNotFoundError(
        f"{advice}. `sgl-prebuilt doctor` says which torch suits your driver.", name="torch"
    )


def is_new_enough_torch(version: str) -> bool:
    return release_of(version) >= release_of(OLDEST_TORCH)


def _advice(extra: str, needed: str) -> str:
    subject = "launching kernels" if extra == "ops" else extra
    return f"{subject} needs {needed}: pip install 'sgl-prebuilt[{extra}]'"

"""Says which extra brings a package that is missing."""

from importlib.util import find_spec


def require_extra(extra: str, *packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            advice = f"{extra} needs {package}: pip install 'sgl-prebuilt[{extra}]'"
            raise ModuleNotFoundError(advice, name=package)

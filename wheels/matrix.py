"""Prints facts from the matrix and pyproject.toml, for make, the Dockerfile and workflows."""

import argparse
import json
import re
from pathlib import Path

HERE = Path(__file__).resolve().parent


def version() -> str:
    # A pattern, since Python 3.10 has no TOML reader and this runs before anything is installed.
    (release,) = re.findall(
        r'^release = "(.+)"$', (HERE.parent / "pyproject.toml").read_text(), re.M
    )
    return str(release)


def main() -> None:
    matrix = json.loads((HERE / "flavours.json").read_text())
    flavours, cpus = matrix["flavours"], matrix["cpus"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fact", choices=["default", "flavours", "version", "torch-index", "github"])
    parser.add_argument("--flavour", choices=flavours, default=matrix["default"])
    parser.add_argument("--tag", help="fail unless this git tag is the version's")
    args = parser.parse_args()
    if args.tag is not None and args.tag != f"v{version()}":
        parser.error(f"the tag is {args.tag}, but pyproject.toml has the version {version()}")

    builds = [
        {"flavour": name, "cpu": cpu, **cpus[cpu]}
        for name, flavour in flavours.items()
        for cpu in flavour["targets"]
    ]
    facts = {
        "default": matrix["default"],
        "flavours": " ".join(flavours),
        "version": version(),
        "torch-index": flavours[args.flavour]["torch_index"],
        "github": f"builds={json.dumps(builds)}\nflavours={json.dumps(list(flavours))}",
    }
    print(facts[args.fact])


if __name__ == "__main__":
    main()

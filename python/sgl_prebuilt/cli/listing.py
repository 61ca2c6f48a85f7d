"""Show the kernels, variants and targets that are shipped."""

import argparse
import json
from typing import Any

from sgl_prebuilt.pack.reader import installed_pack
from sgl_prebuilt.pack.summary import summarise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kernel", help="show each variant of this kernel")
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")


def run(args: argparse.Namespace) -> int:
    summary = summarise(installed_pack())
    if args.kernel:
        if args.kernel not in summary["kernels"]:
            raise ValueError(
                f"no kernel {args.kernel!r}; there are {', '.join(summary['kernels'])}"
            )
        summary["kernels"] = {args.kernel: summary["kernels"][args.kernel]}
    if args.json:
        print(json.dumps(summary, indent=2))
        return 0
    print(f"{summary['name']} {summary['version']}")
    print(f"compilers: {', '.join(f'{n} {v}' for n, v in summary['compilers'].items())}")
    print(f"targets:   {', '.join(summary['targets'])}")
    for name, kernel in summary["kernels"].items():
        print(f"\n{name} ({kernel['language']}, {len(kernel['variants'])} variants)")
        (_print_variants if args.kernel else _print_settings)(kernel)
        for variant, reasons in kernel["excluded"].items():
            for target, reason in reasons.items():
                print(f"  not for {target}: {variant}: {reason}")
    return 0


def _settings(entry: dict[str, Any]) -> dict[str, Any]:
    return {
        **entry["constants"],
        **entry["options"],
        "threads": entry["threads"],
        "pdl": entry["pdl"],
    }


def _print_settings(kernel: dict[str, Any]) -> None:
    """Each compile-time setting, with every value that it takes in some variant."""
    values: dict[str, set[Any]] = {}
    for entries in kernel["variants"].values():
        for entry in entries.values():
            for name, value in _settings(entry).items():
                values.setdefault(name, set()).add(value)
    for name, found in values.items():
        ordered = sorted(found, key=lambda value: (isinstance(value, str), value))
        print(f"  {name}: {', '.join(map(str, ordered))}")


def _print_variants(kernel: dict[str, Any]) -> None:
    for variant, entries in kernel["variants"].items():
        print(f"  {variant}")
        for target, entry in entries.items():
            settings = " ".join(f"{name}={value}" for name, value in _settings(entry).items())
            usage = "{registers} registers, {shared} B shared, {stack} B stack".format(**entry)
            print(f"    {target:8} {settings}; {usage}")

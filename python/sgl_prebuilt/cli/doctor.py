"""Show what is installed, what this machine has, whether they fit, and how to fix it."""

import argparse
import contextlib
import json
import platform
import runpy
from importlib import metadata, util
from pathlib import Path
from typing import Any

from sgl_prebuilt import machine
from sgl_prebuilt._shared.extras import OLDEST_TORCH, is_new_enough_torch
from sgl_prebuilt._version import __version__
from sgl_prebuilt.errors import DriverError, Error, PackError
from sgl_prebuilt.integrations.sglang import verdict as sglang_verdict
from sgl_prebuilt.pack.manifest import Manifest
from sgl_prebuilt.pack.reader import installed_pack


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--require-gpu", action="store_true", help="fail if there is no usable GPU")


def run(args: argparse.Namespace) -> int:
    report = examine(require_gpu=args.require_gpu)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    return 0 if report["ok"] else 1


def examine(*, require_gpu: bool) -> dict[str, Any]:
    """Having no GPU is a problem only with `require_gpu`, since ops also run on the CPU."""
    report: dict[str, Any] = {
        "version": __version__,
        "python": platform.python_version(),
        "pack": None,
        "torch": _installed_torch(),
        "driver_cuda": None,
        "gpus": [],
        "sglang": sglang_verdict.examine(),
        "problems": [],
        "notes": [],
    }
    if manifest := _examine_pack(report):
        _examine_gpus(report, manifest, report["problems" if require_gpu else "notes"])
    _examine_torch(report)
    return {"ok": not report["problems"], **report}


def _examine_pack(report: dict[str, Any]) -> Manifest | None:
    try:
        pack = installed_pack()
        entries = {e.cubin: e for _, _, unit in pack.units() for e in unit.variants.values()}
        for entry in entries.values():
            pack.cubin(entry)
    except PackError as error:
        report["problems"].append(str(error))
        return None
    manifest = pack.manifest
    report["pack"] = {key: getattr(manifest, key) for key in ("flavour", "targets", "compilers")}
    return manifest


def _examine_gpus(report: dict[str, Any], manifest: Manifest, if_absent: list[str]) -> None:
    with contextlib.suppress(DriverError):  # require_driver says the same, with advice
        report["driver_cuda"] = machine.driver_cuda()
    try:
        machine.require_driver(manifest)
        gpus = machine.gpus()
    except DriverError as error:
        absent = report["driver_cuda"] is None or "CUDA_ERROR_NO_DEVICE" in str(error)
        (if_absent if absent else report["problems"]).append(str(error))
        return
    if not gpus:
        if_absent.append("the driver shows no GPU: check CUDA_VISIBLE_DEVICES")
    for gpu in gpus:
        target = None
        try:
            target = machine.require_target(manifest, gpu).name
        except Error as error:
            report["problems"].append(str(error))
        report["gpus"].append({**gpu._asdict(), "target": target})


def _installed_torch() -> dict[str, str | None] | None:
    """Read from its files, since importing torch takes seconds and fails if it is broken."""
    spec = util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    try:
        fields = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    except OSError:
        return {"version": metadata.version("torch"), "cuda": None}
    return {"version": fields["__version__"], "cuda": fields.get("cuda")}


def _examine_torch(report: dict[str, Any]) -> None:
    torch, driver = report["torch"], report["driver_cuda"]
    fix = machine.torch_advice(driver, [gpu["capability"] for gpu in report["gpus"]])
    if torch is None:
        report["notes"].append(f"torch is not installed, and the ops need it. {fix}")
    elif not is_new_enough_torch(torch["version"]):
        report["problems"].append(f"torch {torch['version']} is older than {OLDEST_TORCH}. {fix}")
    elif report["gpus"] and not torch["cuda"]:
        report["problems"].append(f"torch {torch['version']} was built without CUDA. {fix}")
    elif driver and torch["cuda"] and not machine.driver_runs(torch["cuda"], driver):
        report["problems"].append(
            f"torch {torch['version']} needs a driver for CUDA {torch['cuda']}, but this one "
            f"supports CUDA {driver}. {fix}"
        )


def _print(report: dict[str, Any]) -> None:
    pack, torch, driver = report["pack"], report["torch"], report["driver_cuda"]
    rows = [
        ("sgl-prebuilt", report["version"]),
        ("targets", ", ".join(pack["targets"]) if pack else "unknown"),
        ("python", report["python"]),
        ("torch", f"{torch['version']} (CUDA {torch['cuda'] or 'none'})" if torch else "none"),
        ("driver", f"supports CUDA {driver}" if driver else "none"),
    ]
    for gpu in report["gpus"]:
        served = f"runs the {gpu['target']} code" if gpu["target"] else "not supported"
        rows.append((f"cuda:{gpu['ordinal']}", f"{gpu['name']}, sm_{gpu['capability']}: {served}"))
    if report["sglang"]:
        rows.append(("sglang", sglang_verdict.describe(report["sglang"])))
    rows += [("note", note) for note in report["notes"]]
    rows += [("PROBLEM", problem) for problem in report["problems"]]
    if report["ok"]:
        where = "on the GPU" if report["gpus"] else "their torch references, on the CPU"
        rows.append(("verdict", f"ok: ops run {where}" if torch else "ok, once torch is installed"))
    for label, text in rows:
        print(f"{label:13}{text}")

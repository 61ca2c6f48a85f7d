"""Check a wheel or this installation for damage, or a recording against the installed libraries."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from sgl_prebuilt._shared.messages import shorten
from sgl_prebuilt.errors import PackError, RecordingError
from sgl_prebuilt.pack.verify import Verdict, verify_installed, verify_wheel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", type=Path, help="a wheel or a recording; default: the installed package"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    from sgl_prebuilt.recording.lockfile import is_recording

    if args.file and is_recording(args.file):
        return _verify_recording(args.file, args.json)
    try:
        verdict = verify_wheel(args.file) if args.file else verify_installed()
    except PackError as error:
        verdict = Verdict(str(args.file or "sgl-prebuilt"), 0, [shorten(str(error))])
    if args.json:
        print(json.dumps({"ok": not verdict.problems, **asdict(verdict)}, indent=2))
    elif verdict.problems:
        print(shorten("\n  ".join([f"{verdict.subject}: FAILED", *verdict.problems])))
    else:
        print(f"{verdict.subject}: ok; {verdict.variants} compiled variants match the manifest")
    return 1 if verdict.problems else 0


def _verify_recording(path: Path, as_json: bool) -> int:
    from sgl_prebuilt.recording import lockfile
    from sgl_prebuilt.recording.compilers import tools_for

    try:
        recording, problems = lockfile.read(path), []
    except RecordingError as error:
        recording, problems = {}, [shorten(str(error))]
    findings = [
        finding
        for compiler, section in recording.items()
        for finding in tools_for(compiler).check(section, path.resolve().parent)
    ]
    states: list[str] = [finding.state for finding in findings]
    ok = not problems and "changed" not in states
    if as_json:
        report = {"ok": ok, "subject": str(path), "problems": problems}
        print(json.dumps({**report, "findings": [f._asdict() for f in findings]}, indent=2))
    elif problems:
        print("\n  ".join([f"{path}: FAILED", *problems]))
    else:
        labels = {"unchanged": "unchanged", "changed": "changed", "unchecked": "not checked"}
        counts = ", ".join(f"{states.count(state)} {label}" for state, label in labels.items())
        print(f"{path}: {'ok' if ok else 'FAILED'}; {counts}")
        for subject, state, reason in sorted(findings, key=lambda finding: finding.state):
            if state != "unchanged":
                print(shorten(f"  {labels[state]}: {subject}: {reason}"))
    return 0 if ok else 1

"""Check that a recording or a wheel is whole, and still fits its sources and packages."""

import argparse
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from sgl_prebuilt._shared.messages import counted, shorten
from sgl_prebuilt.errors import PackError, RecordingError
from sgl_prebuilt.pack.locate import is_installed_wheel, open_pack
from sgl_prebuilt.pack.reader import Pack
from sgl_prebuilt.pack.verify import OWN_PACKAGE, Verdict, verify_installed, verify_wheel
from sgl_prebuilt.recording.installed import installed_recordings
from sgl_prebuilt.recording.sections import Finding

_LABELS = {"unchanged": "unchanged", "changed": "changed", "unchecked": "not checked"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        help="a wheel, its installed folder or a recording; default: all that is installed",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    from sgl_prebuilt.recording.lockfile import is_recording

    if args.file and is_recording(args.file):
        return _verify_recording(args.file, args.json)
    installed = not args.file or is_installed_wheel(args.file)
    verdict = _verdict(verify_installed if installed else verify_wheel, args.file or OWN_PACKAGE)
    folders = [] if args.file else installed_recordings()
    recorded = [_verdict(verify_installed, folder) for folder in folders]
    ok = not any(each.problems for each in (verdict, *recorded))
    if args.json:
        others = {"recordings": list(map(asdict, recorded))} if recorded else {}
        print(json.dumps({"ok": ok, **asdict(verdict), **others}, indent=2))
    else:
        print(*map(_text, (verdict, *recorded)), sep="\n")
    return 0 if ok else 1


def _verdict(verify: Callable[[Path], Verdict], path: Path) -> Verdict:
    try:
        verdict = verify(path)
    except PackError as error:
        return Verdict(
            "sgl-prebuilt" if path == OWN_PACKAGE else str(path), 0, [shorten(str(error))]
        )
    if verdict.artifacts:
        with suppress(PackError):  # which is among its problems
            verdict = replace(verdict, warnings=_warnings(open_pack(path)))
    is_comparable = verify is verify_installed and path != OWN_PACKAGE and not verdict.problems
    return _compared(verdict, open_pack(path)) if is_comparable else verdict


def _compared(verdict: Verdict, pack: Pack) -> Verdict:
    from sgl_prebuilt.recording.environment import check_installed

    findings = check_installed(pack, Path.cwd())
    changed, unchecked = (
        [_line(finding) for finding in findings if finding.state == state]
        for state in ("changed", "unchecked")
    )
    return replace(verdict, problems=changed, warnings=[*verdict.warnings, *unchecked])


def _line(finding: Finding) -> str:
    return f"{_LABELS[finding.state]}: {finding.subject}: {finding.reason}"


def _warnings(pack: Pack) -> list[str]:
    from sgl_prebuilt.recording.migration import warnings_about

    artifacts = (found for kind in pack.manifest.artifacts for found in pack.artifacts(kind))
    return warnings_about((found, partial(pack.artifact_file, found)) for found in artifacts)


def _text(verdict: Verdict) -> str:
    warnings = [f"warning: {text}" for text in verdict.warnings]
    if verdict.problems:
        return shorten("\n  ".join([f"{verdict.subject}: FAILED", *verdict.problems, *warnings]))
    count = verdict.artifacts
    artifacts = f" and {counted(count, 'artifact')}" if count else ""
    matching = f"{verdict.variants} compiled variants{artifacts} match the manifest"
    return shorten("\n  ".join([f"{verdict.subject}: ok; {matching}", *warnings]))


def _verify_recording(path: Path, as_json: bool) -> int:
    from sgl_prebuilt.recording import lockfile, migration
    from sgl_prebuilt.recording.tools import tools_for

    findings, problems, warnings = [], [], []
    try:
        recording = lockfile.read(path)
        warnings = migration.warnings_about(migration.readable(recording))
        for compiler, section in recording.items():
            findings += tools_for(compiler).check(section, path.resolve().parent)
    except RecordingError as error:
        problems.append(shorten(str(error)))
    states: list[str] = [finding.state for finding in findings]
    ok = not problems and "changed" not in states
    if as_json:
        report = {"ok": ok, "subject": str(path), "problems": problems, "warnings": warnings}
        print(json.dumps({**report, "findings": [f._asdict() for f in findings]}, indent=2))
    elif problems:
        print("\n  ".join([f"{path}: FAILED", *problems]))
    else:
        counts = ", ".join(f"{states.count(state)} {label}" for state, label in _LABELS.items())
        print(f"{path}: {'ok' if ok else 'FAILED'}; {counts}")
        for finding in sorted(findings, key=lambda finding: finding.state):
            if finding.state != "unchanged":
                print(shorten(f"  {_line(finding)}"))
        for text in warnings:
            print(shorten(f"  warning: {text}"))
    return 0 if ok else 1

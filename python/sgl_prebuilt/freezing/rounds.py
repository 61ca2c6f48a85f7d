"""Records, builds and checks in turn, until a strict run with new traffic has no miss."""

import json
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path

from sgl_prebuilt._shared.messages import counted
from sgl_prebuilt._version import __version__
from sgl_prebuilt.capture import own_files, variables
from sgl_prebuilt.capture.misses import RECORD_IT, Reason
from sgl_prebuilt.capture.values import opaque
from sgl_prebuilt.errors import RecordingError
from sgl_prebuilt.freezing import image, sources, upkeep
from sgl_prebuilt.freezing.dockerfile import APP, WHEEL
from sgl_prebuilt.freezing.output import Output
from sgl_prebuilt.freezing.runs import SGL_PREBUILT, Ran, Runner
from sgl_prebuilt.recording import collected, collecting, lockfile
from sgl_prebuilt.recording.journal import Journal

MAX_CHECKS = 5
#: Recording again does not help against these.
_HOPELESS = {Reason.UNSUPPORTED.value, Reason.NO_ADAPTER.value, Reason.UNSEEN.value}


@dataclass
class Freezer:
    runner: Runner
    output: Output
    #: Options of `build`, and the names among them that are left out.
    build_options: Sequence[str]
    leave_out: Sequence[str]
    scratch: Path
    #: What the user has to know at the end.
    notes: list[str] = field(default_factory=list)

    def freeze(self, folders_of_misses: Sequence[Path]) -> Path:
        """Returns the wheel."""
        lock, say = self.output.recording, self.runner.progress.say
        (self.scratch / "files").touch()
        from_production = list(map(collected.read, folders_of_misses))
        upkeep.drop_other_triton(lock, say)
        before = lockfile.read_if_any(lock)
        for found in from_production:
            upkeep.add_launches(lock, found, say)
        self._record("recording", seed=0)
        # The misses of earlier checks, by whether anything new was recorded for them.
        recorded, unreached = set[str](), set[str]()
        for seed in range(1, MAX_CHECKS + 1):
            upkeep.drop_changed(lock, say)
            wheel, built_from = self._build(), lock.read_bytes()
            ran, misses = self._check(wheel, seed)
            if not misses:
                break
            self._explain(misses, recorded, unreached, is_last=seed == MAX_CHECKS)
            self._record(f"recording {counted(len(misses), 'miss', 'misses')}", seed)
            (unreached if lock.read_bytes() == built_from else recorded).update(misses)
        after = lockfile.read(lock)
        for found in from_production:
            self.notes += upkeep.requests_to_add(found, before, after)
        self._publish(wheel, ran, after)
        return self.output.folder / wheel.name

    def _record(self, step: str, seed: int) -> None:
        progress = self.runner.progress
        progress.step(step)
        ran = self.runner.run(["record", "-o", str(self.output.recording)], seed, self._listing())
        collecting.collect(Journal(self.output.recording))  # what has outlived `record`
        if not ran.failure and not lockfile.read_if_any(self.output.recording):
            ran = Ran("the command compiled nothing, so there is nothing to freeze")
        if ran.failure:
            raise RecordingError(f"{ran.failure}{progress.output()}")
        if ran.sent and seed == 0:
            self.notes += [f"the server refused {', '.join(ran.sent.refused)}"] * bool(
                ran.sent.refused
            )
            self.notes += [
                f"{len(ran.sent.failed)} of its batches failed, as when {text}"
                for text in ran.sent.failed[:1]
            ]

    def _build(self) -> Path:
        progress, staging = self.runner.progress, self.scratch / "output"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        if wheel := self.output.wheel_for(self._inputs()):
            progress.say("nothing is new, so the wheel stays")
            return Path(shutil.copy(wheel, staging))
        progress.step("building the wheel")
        command = [*SGL_PREBUILT, "build", str(self.output.recording), "-o", str(staging)]
        log = progress.log
        if subprocess.call([*command, *self.build_options], stdout=subprocess.DEVNULL, stderr=log):
            raise RecordingError(f"the wheel cannot be built{progress.output()}")
        return next(staging.glob(WHEEL))

    def _check(self, wheel: Path, seed: int) -> tuple[Ran, dict[str, str]]:
        """Also returns the reason of each miss, by its text."""
        progress, lock = self.runner.progress, self.output.recording
        progress.step(f"check {seed}: running the command again with no compiling allowed")
        summary, folder = self.scratch / "summary.json", self.scratch / f"misses-{seed}"
        summary.write_text("")
        folder.mkdir()
        allowed = [f"--allow={name}" for name in upkeep.names_left_out(lock, self.leave_out)]
        strict = ["run", "--strict", "--pack", str(wheel), "--summary-json", str(summary), *allowed]
        ran = self.runner.run(strict, seed, self._listing() | {variables.MISSES: str(folder)})
        outcomes = json.loads(summary.read_text() or "null")
        rows = outcomes["misses"] if outcomes else []
        misses = {row["text"]: row["reason"] for row in rows if row["outcome"] == "miss"}
        if not misses and (ran.failure or not outcomes):
            cause = ran.failure or "its hits and misses were not counted"
            raise RecordingError(
                f"with the wheel there was no miss, but {cause}{progress.output()}"
            )
        progress.say(
            f"{counted(outcomes['totals']['hit'], 'hit')}, {counted(len(misses), 'miss', 'misses')}"
        )
        # Timing decides a server's batches, so the same traffic may not meet them again.
        upkeep.add_launches(lock, collected.read(folder), progress.say)
        return ran, misses

    def _explain(
        self, misses: dict[str, str], recorded: set[str], unreached: set[str], is_last: bool
    ) -> None:
        """Raises RecordingError if another round would not help."""
        allow = f"To let it compile, set {variables.ALLOW} to its name."
        for texts, lead, advice in (
            (
                [text for text in misses if misses[text] in _HOPELESS],
                "this cannot be served",
                allow,
            ),
            (
                [text for text in misses if text in recorded],
                "this is still a miss after it was recorded, so it differs in each run",
                "Look for a time, a random value or a temporary path in what is compiled.",
            ),
            (
                [text for text in misses if text in unreached and is_last],
                "the checks need this, but no recording run has reached it",
                "Timing may decide that. Add a request that always needs it, with --requests or in "
                "your command.",
            ),
            (
                list(misses) * is_last,
                f"each of {MAX_CHECKS} checks has found new misses, such as these",
                "If they differ in each run, they cannot be frozen. Otherwise run `freeze` again.",
            ),
        ):
            if texts:
                lines = [f"  {text.removesuffix(RECORD_IT).strip()}" for text in texts[:10]]
                kept = f"What was recorded is kept in {self.output.recording}."
                raise RecordingError("\n".join([f"{lead}:", *lines, advice, kept]))

    def _publish(self, wheel: Path, ran: Ran, recording: lockfile.Recording) -> None:
        self.runner.progress.step("writing the files for the image")
        command, lock = self.runner.command, self.output.recording.absolute()
        ours = lock, lock.with_name(APP), self.scratch.absolute()
        files = sources.files_of(own_files.read(self.scratch / "files"), command, ours)
        port = ran.address[1] if ran.address else None
        self.notes += image.gather(wheel.parent, command, recording, files, port)
        if ran.address and ip_address(ran.address[0]).is_loopback:
            self.notes.append(
                "the server listens only on loopback, so for a container add --host 0.0.0.0"
            )
        for file in self.output.publish(wheel.parent, self._inputs()):
            self.notes.append(f"you have edited the last one, so the new file is {file}")

    def _inputs(self) -> str:
        options = repr([__version__, *self.build_options]).encode()
        return opaque(self.output.recording.read_bytes() + options)

    def _listing(self) -> dict[str, str]:
        return {variables.OWN_FILES: str(self.scratch / "files")}

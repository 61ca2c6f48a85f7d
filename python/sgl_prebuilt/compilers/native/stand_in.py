"""What runs when a program starts ninja, nvcc or a host compiler under `record` or `run`."""

import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from sgl_prebuilt.capture import activation, boot, nesting, variables
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.context import Context
from sgl_prebuilt.capture.misses import Miss, Reason
from sgl_prebuilt.capture.nesting import Parent
from sgl_prebuilt.capture.requests import Made
from sgl_prebuilt.capture.supervisor import shell_status
from sgl_prebuilt.compilers.native import questions, relay, serving
from sgl_prebuilt.compilers.native.calls import Call, read_call
from sgl_prebuilt.compilers.native.drivers import drivers_of
from sgl_prebuilt.compilers.native.toolkit import RealTools, environment_for_real_tools
from sgl_prebuilt.errors import Error, UnsupportedError
from sgl_prebuilt.pack.artifacts import MACHINE, Artifact
from sgl_prebuilt.pack.reader import Pack
from sgl_prebuilt.recording.artifacts.shipped import Shipped
from sgl_prebuilt.recording.modules.names import KIND
from sgl_prebuilt.recording.modules.request import ModuleRequest

if TYPE_CHECKING:
    from sgl_prebuilt.compilers.native.recorder import Recorder

_FAILURES = (Error, OSError, ValueError)


def main() -> NoReturn:
    boot.disarm()  # or its own search for a compiler would start the adapters
    warnings.formatwarning = lambda message, *_, **__: f"{message}\n"
    try:
        with Parent.inherited():
            sys.exit(_run(_Tool(Path(sys.argv[0]).absolute(), sys.argv[1:])))
    except (Error, OSError) as error:
        sys.exit(f"sgl-prebuilt: error: {error}")


def _run(tool: "_Tool") -> int:
    if variables.INNER not in os.environ and not nesting.absorbed(KIND):
        broker.relay = relay.nearest_listener
        if variables.mode() == variables.OFF and Context.of_the_outer_command():
            os.environ[variables.SWITCH] = variables.ON  # its user wants to know of all compiling
        activation.activate(in_stand_in=True)
    if not broker.context.folder:
        tool.become_real()
    if not (call := read_call([str(tool.stand_in), *tool.arguments], Path.cwd())):
        if broker.recording and tool.role:
            questions.remember(tool.role, tool.arguments)
        tool.become_real()
    build = _Build(tool, call)
    return broker.provide(
        call.request,
        build.load,
        build.compile,
        build.collect,
        candidates=build.candidates(),
        explain=build.explain,
    )


class _Tool:
    """The real one that a stand-in stands for."""

    def __init__(self, stand_in: Path, arguments: list[str]) -> None:
        self.stand_in, self.arguments = stand_in, arguments
        self.all = RealTools.of_this_machine()
        path = f"{stand_in.parent.name}/{stand_in.name}"
        self.role, self.real = self.all.roles.get(path), self.all.commands.get(path)
        self.environment = environment_for_real_tools()

    def run_real(self) -> int:
        return shell_status(subprocess.call(self._command(), env=self.environment, close_fds=False))

    def become_real(self) -> NoReturn:
        command = self._command()
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which would be inherited
        os.execve(command[0], command, self.environment)

    def _command(self) -> list[str]:
        if not self.real:
            print(f"sgl-prebuilt: this machine has no {self.stand_in.name}", file=sys.stderr)
            sys.exit(127)
        # So that no RPATH or depfile leads into the temporary folder.
        # A host compiler that is named there, as with -ccbin, is no part of the real toolkit.
        old = re.compile(f"{re.escape(str(self.stand_in.parent.parent))}/(?!tools/|chosen/)")
        return [
            *self.real,
            *(old.sub(lambda _: f"{self.all.cuda_home}/", w) for w in self.arguments),
        ]


class _Build:
    """The broker's steps for one call. Their results are exit statuses."""

    def __init__(self, tool: _Tool, call: Call) -> None:
        self._tool, self._request, self._module = tool, call.request, call.module
        self._role, self._obstacle = call.role, call.request.obstacle
        self._recorder: Recorder | None = None
        self._stale: list[Artifact] = []
        self._built = broker.folder(KIND) / "built"
        packs = map(Pack, self._built.glob("*/pack"))
        built = (Shipped(pack, found) for pack in packs for found in pack.artifacts(KIND))
        self._shipped = [*broker.shelves.of_kind(KIND), *built]

    def candidates(self) -> list[Shipped]:
        if not (module := self._module):
            return []
        # Under `record`, compilers that are here can tell more than serving compares.
        if broker.context.serving or not all(driver.program for driver in drivers_of(module)):
            return list(filter(None, [serving.find(module, self._shipped)]))
        earlier, recorder = serving.alike(module, self._shipped), self._scanned(module)
        made_with = {found.artifact.inputs.get(MACHINE) for found in earlier}
        return earlier if recorder and made_with == {recorder.fingerprint} else []

    def load(self, found: Shipped) -> int:
        assert self._module
        serving.serve(self._module, found, self._role)
        return 0

    def explain(self) -> Miss:
        assert self._module
        return serving.why_not(self._module, self._shipped)

    def compile(self) -> int:
        if not self._tool.real:
            miss = self.explain() if self._module else Miss(Reason.UNSUPPORTED, [self._obstacle])
            text = miss.text(self._request.name)
            raise UnsupportedError(f"{text} There is no {self._tool.stand_in.name} to compile it.")
        for result in self._module.results if self._module else ():
            if result.is_symlink():  # into a pack, from an earlier run
                result.unlink()
        if not broker.recording:
            self._tool.become_real()
        if module := self._module:
            self._scanned(module)
            self._stale = [found.artifact for found in serving.alike(module, self._shipped)]
            for command in module.commands if self._role == "ninja" else ():
                command.output.unlink(missing_ok=True)  # which it may take to be up to date
        return self._tool.run_real()

    def collect(self, status: int) -> Made | None:
        """It takes the place of the earlier modules."""
        if status or not self._module:
            return None if status else self._request.refused(self._obstacle)
        try:
            if self._recorder:
                return self._finished(self._recorder)
        except _FAILURES as error:
            self._obstacle = str(error)
        refusal = self._request.refused(self._obstacle).artifact
        return Made(replace(refusal, origin=self._origin(), replaces=_history(self._stale)))

    def _origin(self) -> str:
        from sgl_prebuilt.compilers.native.recorder import origin_of

        assert self._module
        is_a_part = self._request.origin != self._role
        return self._request.origin if is_a_part else origin_of(self._module.folders, self._role)

    def _scanned(self, module: ModuleRequest) -> "Recorder | None":
        """Once, and before the compilers run. None if the module cannot be recorded."""
        from sgl_prebuilt.compilers.native.recorder import Recorder

        try:
            if not self._recorder and not self._obstacle:
                given = drivers_of(module), broker.context.folder, self._tool.environment
                self._recorder = Recorder(module, *given)
        except _FAILURES as error:
            self._obstacle = str(error)
        return self._recorder

    def _finished(self, recorder: "Recorder") -> Made:
        from sgl_prebuilt.recording.artifacts.section import ArtifactSection
        from sgl_prebuilt.recording.artifacts.unpacking import unpack_recording

        artifact, contents = recorder.finish(self._origin(), self._tool.all.by_role())
        # The machine may be back as it was before another module replaced this very one.
        same = {replace(artifact, cpu=cpu).identity for cpu in ("", platform.machine())}
        rivals = (found for _, found in self._shipped if same.intersection(found.replaces))
        artifact = replace(artifact, replaces=_history([*self._stale, *rivals]))
        # For the program's other processes, which would each compile it again.
        self._built.mkdir(parents=True, exist_ok=True)
        folder, section = (
            Path(tempfile.mkdtemp(dir=self._built)),
            ArtifactSection.of(artifact, contents),
        )
        unpack_recording({KIND: section}, folder / "unfinished").rename(folder / "pack")
        return Made(artifact, contents)


def _history(replaced: list[Artifact]) -> list[str]:
    """It is longer than any of theirs, which is how a merge tells the later artifact."""
    longest = max((artifact.replaces for artifact in replaced), key=len, default=[])
    return [*longest, *dict.fromkeys(artifact.identity for artifact in replaced)]

"""Tells what a call of ninja or of a compiler is: a question, a request, or neither."""

import getopt
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sgl_prebuilt.capture import nesting
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.compilers.native.ninja_file import read_steps
from sgl_prebuilt.compilers.native.toolkit import RealTools
from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.recording.modules.command import INPUT, parse_command, role_of, split_shell
from sgl_prebuilt.recording.modules.names import KIND
from sgl_prebuilt.recording.modules.request import ModuleRequest

_ONLY_READS = {"-E", "-M", "-MM", "-fsyntax-only", "--dryrun", "-###"}


class Call(NamedTuple):
    request: Request
    #: None if it cannot be served, and then the request's obstacle says why.
    module: ModuleRequest | None
    role: str


class _Read(NamedTuple):
    name: str
    module: ModuleRequest | None = None
    problem: str = ""


def read_call(words: list[str], cwd: Path) -> Call | None:
    """`words` start with a stand-in's absolute path. None if they compile nothing."""
    stand_in, tools = Path(words[0]), RealTools.of_this_machine()
    toolkits = [stand_in.parent.parent, Path(tools.cuda_home), Path("/usr/local/cuda")]
    path, tool = f"{stand_in.parent.name}/{stand_in.name}", stand_in.name
    if not (read := (_of_ninja if tool == "ninja" else _of_a_compiler)(words, cwd, toolkits)):
        return None
    if path not in tools.roles:  # another machine could not tell it from the default compiler
        read = _Read(read.name, problem=f"it is compiled by {tool}. Name that in CC or CXX instead")
    role = tools.roles.get(path) or role_of(tool)
    aliases = role, tool.removeprefix("sgl-prebuilt-"), read.name.partition(".")[0]
    facts = read.module.inputs if read.module else {}
    request = Request(KIND, read.name, nesting.origin_or(role), facts, {}, aliases, read.problem)
    return Call(request, read.module, role)


def _of_a_compiler(words: list[str], cwd: Path, toolkits: Sequence[Path]) -> _Read | None:
    inputs = [w for w in words[1:] if INPUT.fullmatch(w) or w == "-" or w.startswith("@")]
    if {"-x", "-o"} <= {*words}:  # then a source may have any name
        inputs = inputs or words[words.index("-o") + 1 :][:1]
    if not inputs or _ONLY_READS.intersection(words):
        return None
    name = Path(inputs[0]).stem
    try:
        command = parse_command(words, cwd)
        request = ModuleRequest(cwd, [command], [command.output], toolkits)
    except UnsupportedError as error:
        return _Read(name, problem=str(error))
    return _Read(request.name, request)


def _of_ninja(words: list[str], cwd: Path, toolkits: Sequence[Path]) -> _Read | None:
    if {"--version", "-t", "-n", "-h", "--help"}.intersection(words):
        return None
    folder = cwd
    try:
        given, targets = getopt.gnu_getopt(words[1:], "C:f:j:k:l:d:w:v", ["verbose", "quiet"])
        options = dict(given)
        folder = Path(os.path.realpath(cwd / options.get("-C", ".")))
        steps = read_steps(folder / options.get("-f", "build.ninja"), targets)
        if not steps:
            return None
        commands = [parse_command(split_shell(step.command), folder) for step in steps]
        for step, command in zip(steps, commands, strict=True):
            if [os.path.normpath(folder / path) for path in step.outputs] != [
                os.path.normpath(command.output)
            ]:
                raise UnsupportedError(f"{step.outputs[0]} is not the output of its own command")
            command.depfile = folder / step.depfile if step.depfile else None
        results = [c.output for step, c in zip(steps, commands, strict=True) if step.wanted]
        request = ModuleRequest(folder, commands, results, toolkits)
    except (UnsupportedError, OSError, getopt.GetoptError) as error:
        return _Read(folder.name, problem=str(error))
    return _Read(request.name, request)

"""What the compilers say about themselves. Libraries ask, and choose their flags by the answer."""

import json
import os
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sgl_prebuilt.recording.context import Context

KIND = "native"
#: Its name among an artifact's files.
FILE = "answers.json"
_OF_A_HOST_COMPILER = (
    "--version",
    "-v",
    "-dumpversion",
    "-dumpfullversion",
    "-dumpfullversion -dumpversion",
    "-dumpmachine",
)
_QUESTIONS = {
    "ninja": ("--version",),
    "nvcc": ("--version", "-V"),
    "cc": _OF_A_HOST_COMPILER,
    "c++": _OF_A_HOST_COMPILER,
}


class Answer(NamedTuple):
    stdout: str
    stderr: str


#: By role, and then by the arguments.
Answers = dict[str, dict[str, Answer]]


def ask(programs: Mapping[str, Sequence[str]], environment: Mapping[str, str]) -> Answers:
    """`programs` has the command for each role."""
    answers: Answers = {}
    for role in _QUESTIONS.keys() & programs.keys():
        for question in _QUESTIONS[role]:
            words, english = [*programs[role], *question.split()], {**environment, "LC_ALL": "C"}
            result = subprocess.run(words, env=english, capture_output=True)
            if result.returncode == 0:
                answer = Answer(os.fsdecode(result.stdout), os.fsdecode(result.stderr))
                answers.setdefault(role, {})[question] = answer
    return answers


def to_bytes(answers: Answers) -> bytes:
    return json.dumps(answers, sort_keys=True).encode()


def recorded(context: Context) -> Answers:
    """Those of the compilers that made the most modules, if the packs come from several."""
    shipped = context.shipped(KIND)
    uses = Counter(found.artifact.files[FILE] for found in shipped)
    sets = {found.artifact.files[FILE]: found for found in shipped}
    answers: Answers = {}
    for sha256, _ in uses.most_common():
        for role, given in json.loads(sets[sha256].read(FILE)).items():
            asked = (question for question in _QUESTIONS.get(role, ()) if question in given)
            answers.setdefault(role, {question: Answer(*given[question]) for question in asked})
    return answers

"""The rule for keys: after any one change, a graph gets a cold compile's code, or it is a miss.

`--slow` tries every setting, and `-s` prints the counts.
"""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

from sgl_prebuilt.build.toolchain import triton_toolchain
from support import commands
from support.triton_stubs import TRITON_OF_TORCH, StubMachine

pytestmark = pytest.mark.toolchain
PROGRAMS = Path(__file__).with_name("programs")
#: For each program, the edits that give it other code.
EDITS = {
    "attention": [
        *("the math backend", "autocast", "a kernel of the dispatcher", "a function of torch"),
    ],
    "layers": ["determinism"],
    "pointwise": [
        *("the default dtype", "a new decomposition", "torch's own function as a decomposition"),
        *("a new lowering", "another op's lowering", "a fallback"),
        *("a method of the code generator", "the compiler", "the library"),
        "an option of the compiler",
    ],
    "training": ["autocast"],
    "custom_op": ["a fake's dtype", "a fake's strides"],
    "lowered": ["a factor"],
    "decomposed": ["a factor"],
    "patterned": ["a factor"],
    "with_a_pass": ["a factor"],
    "frozen": ["a scalar weight", "weights that were equal"],
    "mutating": ["inputs that share memory"],
    "own_kernel": ["a constant of a kernel's helper"],
    "model": [
        *("a global", "an entry of a table", "a closure", "a default", "a method"),
        *("a class's attribute", "a method of torch's", "a function of torch's for another"),
        *("a new entry", "a module's new attribute", "a hidden builtin"),
        *("a field", "a new field", "an instance's method"),
        *("training mode", "another layer", "one more layer", "a hook", "a global hook"),
        *("a weight's dtype", "a weight that learns", "an argument", "an input's dtype"),
        *("an input's strides", "a dynamic input", "a native function for another"),
    ],
    "objects": [
        *("a tensor's new attribute", "a filled slot", "one list twice", "the order of a set"),
        *("a virtual subclass", "a function's new attribute"),
        *("a class's new attribute", "an attribute that torch lacked", "an attribute that raised"),
        *("a class's name", "a function's name", "the fields of a pattern"),
    ],
    "inheriting": ["a table of a named tuple"],
    "subclassing": ["a subclass of float"],
    "constructing": ["what a factory holds"],
    "reading": ["an environment variable"],
    "assuming": ["a result that is assumed constant"],
}
UNCHANGED = [f"{program}:nothing" for program in EDITS]
EDITED = [f"{program}:{edit}" for program, edits in EDITS.items() for edit in edits]
#: These may or may not change a program's code.
MODES = ["autocast", "determinism", "the precision of products", "inference mode"]
SHARE = 8
LIBDEVICE = "triton/backends/nvidia/lib/libdevice.10.bc"


class Cases(StubMachine):
    def __init__(self, tmp_path_factory):
        super().__init__(tmp_path_factory, TRITON_OF_TORCH, "")
        shutil.copytree(PROGRAMS, self.folder, dirs_exist_ok=True)
        tools = sorted(Path(self.path[0], "triton/backends/nvidia/bin").glob("ptxas*"))
        bundled = next(t for t in tools if self.cuda.version not in commands.run(t, "-V").stdout)
        own, oldest = (
            Path(path, LIBDEVICE) for path in (self.path[0], triton_toolchain("3.6.0").path)
        )
        others = self.cuda.root / "nvvm/libdevice/libdevice.10.bc", oldest
        libdevice = next(file for file in others if file.read_bytes() != own.read_bytes())
        self.env |= {f"OTHER_TRITON_{n}_PATH": str(bundled) for n in ("PTXAS", "PTXAS_BLACKWELL")}
        self.env["OTHER_TRITON_LIBDEVICE_PATH"] = str(libdevice)
        self.recorded = self.outcomes(UNCHANGED, "record", "-o", self.lock)
        self.install()

    def outcomes(self, cases, *prefix, **options):
        printed = self.app(
            *prefix, steps=["cached" if prefix else "cold", *cases], **options
        ).stdout
        lines = (line.removeprefix("case ") for line in printed.splitlines() if line[:5] == "case ")
        found = dict(map(json.loads, lines))
        assert list(found) == cases
        return found

    def served(self, cases, status):
        strict = "run", "--strict", "--pack", self.wheel
        return self.outcomes(cases, *strict, env={"SERVED": "1"}, status=status)

    def settings(self):
        return json.loads(self.app(steps="list").stdout.splitlines()[0].removeprefix("settings "))


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return Cases(tmp_path_factory)


def check(cases, changed):
    """Returns each case's outcome when it was compiled cold, and when it was served."""
    cold, served = cases.outcomes(changed), cases.served([*UNCHANGED, *changed], status=1)
    verdicts = {}
    for case in (case for case in changed if "refused" not in cold[case]):
        is_right = served[case].get("code") == cold[case]["code"]
        verdicts[case] = "missed" if "miss" in served[case] else "served" if is_right else "wrong"
    print(f"\n{len(verdicts)} changes:", dict(Counter(verdicts.values())))
    assert [case for case, verdict in verdicts.items() if verdict == "wrong"] == []
    assert {*verdicts.values()} == {"served", "missed"}
    return cold, served


def test_every_edit_and_a_seeded_share_of_the_settings(cases):
    changes = [f"{p}:{change}" for p in ("attention", "layers") for change in cases.settings()]
    cold, served = check(cases, [*EDITED, *random.Random(0).sample(changes, SHARE)])
    for case in EDITED:  # or the case could not fail
        before = cases.recorded[f"{case.partition(':')[0]}:nothing"]
        assert isinstance(cold[case]["code"], list) and cold[case]["code"] != before["code"], case
    for case in UNCHANGED:
        assert served[case]["code"] == cases.recorded[case]["code"], case
    assert [case for case in UNCHANGED if served[case]["generated"]] == []
    assert served["attention:nothing"]["traced"] == served["layers:nothing"]["traced"] == 0
    skipped = {case for case in UNCHANGED if not served[case]["traced by Dynamo"]}
    programs = ["model", "objects", "reading", "attention", "layers"]
    if torch.__version__ >= "2.13":  # before, such a number is a graph break
        programs.append("subclassing")
    assert skipped >= {f"{program}:nothing" for program in programs}
    for case, cause in {
        "attention:the math backend": "flash_sdp_enabled is False, not True",
        "custom_op:a fake's dtype": "what the graph's ops return differs",
        "lowered:a factor": "the lowering of own.op.default differs",
        "frozen:a scalar weight": "a constant or a frozen weight differs",
    }.items():
        assert cause in served[case]["miss"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_every_setting(cases):
    changes = [*cases.settings(), *MODES]
    assert "torch.backends.cuda.enable_flash_sdp(False)" in changes
    tried = [f"{p}:{change}" for p in ("attention", "layers", "training") for change in changes]
    check(cases, list(dict.fromkeys([*EDITED, *tried])))

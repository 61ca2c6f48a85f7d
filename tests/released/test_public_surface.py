"""What 0.2.0 offered to programs is still there. The description is never regenerated."""

import json
import re
from pathlib import Path

import pytest

import sgl_prebuilt as sp
from support import commands
from support.public_surface import breaks, describe

RELEASED = json.loads(Path(__file__).with_name("surface-0.2.0.json").read_text())


def test_names_parameters_schemas_and_flags():
    assert list(breaks(RELEASED["interfaces"], describe())) == []


@pytest.mark.parametrize("name", RELEASED["environment"])
def test_an_environment_variable_is_still_read_and_documented(name):
    package = Path(sp.__file__).parent
    assert any(f'"{name}"' in path.read_text() for path in package.rglob("*.py"))
    assert any(
        re.search(rf"{name}\b", path.read_text()) for path in commands.ROOT.glob("docs/**/*.md")
    )


@pytest.mark.parametrize(
    ("replacement", "complaint"),
    [
        (lambda input, weight, eps=1e-6, out=None, enable_pdl=None, extra=0: 0, None),
        (lambda input, weight, eps=1e-6, out=None, enable_pdl=None, *, extra: 0, "extra is new"),
        (lambda input, weight, eps=1e-5, out=None, enable_pdl=None: 0, "eps was"),
        (lambda input, weight, eps=1e-6, enable_pdl=None, out=None: 0, "out was"),
        (lambda input, weight, eps=1e-6, *, out=None, enable_pdl=None: 0, "out was"),
        (lambda input, gain, eps=1e-6, out=None, enable_pdl=None: 0, "weight was"),
        (None, "sgl_prebuilt.rmsnorm() is gone"),
    ],
)
def test_a_change_is_found_and_an_optional_addition_is_allowed(monkeypatch, replacement, complaint):
    monkeypatch.setattr(sp, "rmsnorm", replacement)
    found = "\n".join(breaks(RELEASED["interfaces"], describe()))
    assert complaint in found if complaint else not found

"""The claims in the docs that a program can check."""

import inspect
import json
import re

import pytest

import sgl_prebuilt as sp
from benchmarks.chart import chart
from sgl_prebuilt import ops
from support.commands import ROOT

OPS = {name: inspect.signature(getattr(sp, name)) for name in ops.__all__}


def page(name):
    return (ROOT / name).read_text()


def comparison():
    return json.loads(page("docs/comparison.json"))


def test_enable_pdl_is_offered_for_the_ops_that_take_it():
    (rule,) = re.findall(r"^\| PDL \|.*", page("docs/ops.md"), re.M)
    taking = {name for name, signature in OPS.items() if "enable_pdl" in signature.parameters}
    assert set(re.findall(r"`(\w+)`", rule)) & OPS.keys() == taking


@pytest.mark.parametrize("name", ["docs/ops.md", "docs/moe.md", "docs/adaln.md"])
def test_a_written_signature_has_the_ops_arguments(name):
    written = [call for call in re.findall(r"`(\w+)\(([^`]+)\)`", page(name)) if call[0] in OPS]
    assert written
    for op, arguments in written:
        names = [argument.partition("=")[0].strip() for argument in arguments.split(",")]
        assert names == list(OPS[op].parameters)[: len(names)], op


@pytest.mark.parametrize("name", ["README.md", "docs/performance.md"])
def test_the_comparison_with_sglang_is_the_measured_one(name):
    measured = set()
    for result in comparison()["results"]:
        rate, wait = result["tokens_per_s"], result["first_token_ms"]
        mark = "**" if wait["ours"] > wait["peer"] else ""
        measured.add(
            "| {model}, {batch} / {prompt} | ".format(**result)
            + f"{rate['ours']:,} | {rate['peer']:,} | {rate['ours'] / rate['peer']:.2f} | "
            + f"{mark}{wait['ours']}{mark} | {wait['peer']} |"
        )
    shown = set(re.findall(r"^\| (?:Llama|Qwen)[\w.-]+, .*", page(name), re.M))
    assert {row for row in measured if "**" in row} <= shown <= measured


def test_the_chart_is_drawn_from_the_comparison():
    assert page("docs/speed.svg") == chart(comparison()) + "\n"

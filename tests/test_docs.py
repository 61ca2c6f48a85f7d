"""The claims in the docs that a program can check."""

import importlib.util
import inspect
import json
import re
from pathlib import Path
from statistics import geometric_mean

import pytest

import sgl_prebuilt as sp
from benchmarks.drawn import report
from benchmarks.engine.chart import chart
from docs.generate_reference import pages
from sgl_prebuilt import ops
from sgl_prebuilt._shared.settings import VARIABLES
from support.commands import ROOT

OPS = {name: inspect.signature(getattr(sp, name)) for name in ops.__all__}
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
ARCHITECTURE, OPS_PAGE = "docs/contributing/architecture.md", "docs/reference/ops.md"
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def page(name):
    return (ROOT / name).read_text()


def comparison():
    return json.loads(page("docs/comparison.json"))


def anchors(text):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", text), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def quoted_paths(text):
    """Those with a folder or a file type. Each starts at the root, or else in the package."""
    words = re.findall(r"`([\w./-]+)`", CODE_BLOCK.sub("", text))
    paths = [word for word in words if re.search(r"/|\.(py|toml|txt|cpp|cuh|h)$", word)]
    return [path if (ROOT / path).exists() else f"python/sgl_prebuilt/{path}" for path in paths]


@pytest.mark.parametrize("name", PAGES)
def test_every_relative_link_leads_to_a_file_and_a_heading(name):
    prose = re.sub(r"`[^`]*`", "", CODE_BLOCK.sub("", page(name)))
    for file, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / name).parent / file if file else ROOT / name
        assert target.exists(), file
        assert not anchor or anchor in anchors(target.read_text()), f"{file}#{anchor}"


def test_the_generated_pages_are_current():
    assert [path.name for path, text in pages().items() if path.read_text() != text] == []


def test_every_variable_that_users_set_is_described():
    sources = "".join(path.read_text() for path in Path(sp.__file__).parent.rglob("*.py"))
    internal = {"CONTEXT", "FOLDER", "JOB", "OWN_FILES", "PARENT", "PYTHON", "REAL_TOOLS", "TOOLS"}
    read = set(re.findall(r'"SGL_?PREBUILT_([A-Z_]+)"', sources)) - internal
    assert read == {name.partition("PREBUILT_")[2] for name in VARIABLES} - {""}


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\((docs/.*?)\)", page("README.md").partition("## Documentation")[2])
    assert set(listed) == set(PAGES[1:])


def test_the_paths_on_the_architecture_page_exist():
    paths = quoted_paths(page(ARCHITECTURE))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_excerpts_on_the_architecture_page_are_in_the_files_that_it_names():
    text = page(ARCHITECTURE)
    files = [path for path in quoted_paths(text) if (ROOT / path).is_file()]
    sources = ["".join(page(file).split()) for file in files]
    excerpts = [code for language, code in CODE_BLOCK.findall(text) if language != "text"]
    assert excerpts
    for code in excerpts:
        excerpt = "".join(code.split()).removesuffix("...")
        assert any(excerpt in source for source in sources), code


def test_the_pictures_of_the_layers_are_the_import_contracts():
    (block,) = [code for kind, code in CODE_BLOCK.findall(page(ARCHITECTURE)) if kind == "text"]
    pictures = [re.findall(r"^(\w.*?)  ", picture, re.M) for picture in block.split("\n\n")]
    contracts = re.findall(r"^layers = \[(.*?)\]", page("pyproject.toml"), re.M | re.S)
    assert pictures == [re.findall(r'"(.*?)"', layers) for layers in contracts] != []


def test_enable_pdl_is_offered_for_the_ops_that_take_it():
    (rule,) = re.findall(r"^\| PDL \|.*", page(OPS_PAGE), re.M)
    taking = {name for name, signature in OPS.items() if "enable_pdl" in signature.parameters}
    assert set(re.findall(r"`(\w+)`", rule)) & OPS.keys() == taking


def test_every_op_is_in_the_reference():
    assert OPS.keys() <= set(re.findall(r"`(\w+)[(`]", page(OPS_PAGE)))


def test_a_written_signature_has_the_ops_arguments():
    written = [call for call in re.findall(r"`(\w+)\(([^`]+)\)`", page(OPS_PAGE)) if call[0] in OPS]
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
    shown = set(re.findall(r"^\| (?:Llama|Qwen|Gemma|gpt)[\w.-]+, .*", page(name), re.M))
    assert {row for row in measured if "**" in row} <= shown <= measured


@pytest.mark.parametrize("name", ["README.md", "docs/performance.md"])
def test_the_plugins_table_is_the_measured_one(name):
    measured = set()
    for result in json.loads(page("docs/plugin.json"))["results"]:
        rate, wait = result["tokens_per_s"], result["first_token_ms"]
        slower, later = "**" * (rate["on"] < rate["off"]), "**" * (wait["on"] > wait["off"])
        measured.add(
            "| {model} | {batch} / {prompt} | ".format(**result)
            + f"{slower}{rate['on']:,}{slower} | {rate['off']:,} | "
            + f"{rate['on'] / rate['off']:.2f} | {later}{wait['on']}{later} | {wait['off']} |"
        )
    shown = set(re.findall(r"^\| (?:Llama|Qwen)[\w.-]+ \| \d+ / .*", page(name), re.M))
    assert shown and {row for row in measured if "**" in row} <= shown <= measured


def test_every_benchmark_command_finds_its_file():
    names = set(re.findall(r"python -m benchmarks\.(\w+)", page("docs/performance.md")))
    assert names
    for name in names:
        (file,) = [
            *ROOT.glob(f"benchmarks/*/{name}.py"),
            *ROOT.glob(f"benchmarks/{name}/__main__.py"),
        ]
        module = f"{name}.__main__" if file.stem == "__main__" else name
        assert importlib.util.find_spec(f"benchmarks.{module}").origin == str(file)


def test_the_chart_is_drawn_from_the_comparison():
    assert page("docs/speed.svg") == chart(comparison()) + "\n"


def test_the_drawn_shapes_tables_and_chart_are_the_measured_ones():
    rows = [report.Row(**row, limit=0, absent={}) for row in json.loads(page("docs/drawn.json"))]
    assert page("docs/drawn.svg") == report.chart(rows)
    for op in {row.op for row in rows}:
        speeds = [row.speed() for row in rows if row.op == op and row.peer()]
        figures = [f"{summary(speeds):.2f}" for summary in (geometric_mean, min, max)]
        figures += [str(sum(speed < bound for speed in speeds)) for bound in (1, 0.95)]
        for name in ("README.md", "docs/performance.md"):
            (shown,) = re.findall(rf"^\| `{op}` \| [^|]+ \| (.*) \|$", page(name), re.M)
            assert shown.split(" | ") == figures

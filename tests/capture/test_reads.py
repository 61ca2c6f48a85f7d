"""What a shortcut's trace has read is compared, and nothing else is."""

import functools
import importlib
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given, strategies as st

from sgl_prebuilt.capture import reads, watching
from sgl_prebuilt.capture.reads import Reads
from sgl_prebuilt.capture.values import captured, outline
from sgl_prebuilt.capture.watching import Watch

SOURCE = """
import os
ROPE_BASE, TABLE, UNUSED = 64, {"warps": 4}, 0

class Settings:
    stages = 3

def helper():
    return ROPE_BASE * TABLE["warps"] * Settings.stages

def trace():
    return helper(), os.environ.get("TRACED_SPLIT"), os.environ.get("TRACED_LOG_DIR")
"""


@pytest.fixture
def traced(tmp_path, monkeypatch):
    (tmp_path / "traced.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(watching, "_so_far", Reads())
    monkeypatch.setattr(Watch, "saw_data", False)
    yield importlib.import_module("traced")
    sys.modules.pop("traced", None)
    reads._source_digest.cache_clear()
    reads._location.cache_clear()


def watched(module):
    watch = Watch()
    module.trace()
    return Reads.from_bytes(watch.stop().to_bytes())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m, p: p.setattr(m, "ROPE_BASE", 32), "the value of traced.ROPE_BASE"),
        (lambda m, p: p.setitem(m.TABLE, "warps", 8), "the value of traced.TABLE"),
        (lambda m, p: p.setattr(m.Settings, "stages", 2), "the value of traced.Settings.stages"),
        (lambda m, p: p.setattr(m, "helper", lambda: 0), "the value of traced.helper"),
        (lambda m, p: p.setenv("TRACED_SPLIT", "2"), "the variable TRACED_SPLIT"),
    ],
)
def test_each_change_is_named(traced, monkeypatch, change, cause):
    read = watched(traced)
    monkeypatch.setattr(traced, "UNUSED", 1)
    monkeypatch.setenv("TRACED_LOG_DIR", "/elsewhere")
    assert list(read.changes()) == []
    change(traced, monkeypatch)
    assert list(read.changes()) == [f"{cause} differs"]


def test_a_helper_that_is_memoised_counts_for_later_traces_too(traced, monkeypatch):
    monkeypatch.setattr(traced, "trace", functools.cache(traced.trace))
    watched(traced)
    later = watched(traced)
    monkeypatch.setenv("TRACED_SPLIT", "2")
    assert list(later.changes()) == ["the variable TRACED_SPLIT differs"]


def test_a_trace_that_reads_a_data_file_gives_no_shortcut(traced, tmp_path):
    (tmp_path / "tiles.json").write_text("64")
    watch = Watch()
    (tmp_path / "tiles.json").read_text()
    assert watch.stop() is None


def test_a_function_is_told_apart_by_what_it_holds():
    def make(first, second, field):
        owner = SimpleNamespace(field=field)
        return lambda default=first: (second, owner)

    values = [(1, 1, 1), (1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2)]
    assert len({captured(make(*each), depth=2) for each in values}) == 4


def test_a_source_is_compared_even_before_it_is_imported(traced, tmp_path):
    read = watched(traced)
    del sys.modules["traced"]
    reads._source_digest.cache_clear()
    assert list(read.changes()) == []
    (tmp_path / "traced.py").write_text(SOURCE.replace("64", "32"))
    reads._source_digest.cache_clear()
    assert list(read.changes()) == ["the source of traced differs"]


def test_how_a_program_was_started_does_not_count(traced, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "alias", traced)
    (read := Reads()).add_package("hypothesis")
    assert "hypothesis.strategies" in read.files and "traced" in read.if_imported
    assert {"alias", "__main__", "sitecustomize", "pytest"}.isdisjoint(
        read.files | read.if_imported
    )
    (tmp_path / "traced.py").write_text("")
    reads._source_digest.cache_clear()
    assert list(read.changes()) == ["the source of traced differs"]
    del sys.modules["traced"]
    assert list(read.changes()) == []


plain = st.none() | st.booleans() | st.integers() | st.text(max_size=4)
nested = st.recursive(plain, lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner))


@given(nested, nested)
def test_two_values_have_one_outline_only_if_they_are_the_same(first, second):
    assert (outline(first, 99) == outline(second, 99)) == (repr(first) == repr(second))

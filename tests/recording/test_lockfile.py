import json
import subprocess

import pytest
from hypothesis import given, settings, strategies as st

import sgl_prebuilt as sp
from sgl_prebuilt.pack.manifest import TunedChoice
from sgl_prebuilt.recording import lockfile
from sgl_prebuilt.recording.kernels.section import (
    RecordedFunction,
    Specialisation,
    TritonSection,
    source_name,
)
from support import commands

constants = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
launches = st.builds(
    Specialisation,
    st.text(),
    st.dictionaries(st.text(), constants, max_size=2),
    st.just({"num_warps": 4}),
)
timings = st.lists(st.tuples(st.sampled_from("xy"), st.floats(0, 100)), max_size=2).map(tuple)
choices = st.builds(
    TunedChoice, st.sampled_from("ab"), st.sampled_from("xy"), st.just(90), st.just("v"), timings
)


def recording_of(function="f", lines=("pass",), launches=(), choices=(), triton="3.6.0"):
    name = source_name(function, list(lines))
    variants = {launch.name: launch for launch in launches}
    kernel = RecordedFunction(function, "module", [90], variants, list(choices))
    return {"triton": TritonSection(triton, {name: kernel}, {name: list(lines)})}


recordings = st.builds(
    recording_of,
    st.sampled_from(["f", "größe", "_g_1"]),
    st.lists(st.text(max_size=5), max_size=1),
    st.lists(launches, max_size=3),
    st.lists(choices, max_size=2, unique=True),
)


@given(st.lists(recordings, min_size=1, max_size=4))
def test_merging_keeps_everything_and_survives_the_file(parts):
    merged = lockfile.merge(parts)
    assert lockfile.parse(lockfile.serialise(merged).encode()) == merged
    assert lockfile.merge([merged, merged]) == merged
    for part in parts:
        for name, kernel in part["triton"].kernels.items():
            assert kernel.variants.items() <= merged["triton"].kernels[name].variants.items()
            kept = {choice[:4]: choice for choice in merged["triton"].kernels[name].choices}
            assert all(bool(c.timings) <= bool(kept[c[:4]].timings) for c in kernel.choices)


def test_the_newest_choice_comes_first():
    old, new = (TunedChoice("key", config, 90, "v") for config in ("old", "new"))
    merged = lockfile.merge([recording_of(choices=[old]), recording_of(choices=[new])])
    assert [kernel.choices for kernel in merged["triton"].kernels.values()] == [[new, old]]


SAMPLE = recording_of(launches=[Specialisation("x: *fp32", {"BLOCK": 128}, {"num_warps": 4})])
TEXT = lockfile.serialise(SAMPLE, indent=1)


def test_a_bom_and_crlf(tmp_path):
    (tmp_path / "lock").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert lockfile.read(tmp_path / "lock") == SAMPLE


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (TEXT[:-20], "no recording, or a damaged one"),
        ("[]", "no recording, or a damaged one"),
        (TEXT.replace('"format": 3', '"format": 4'), "recording format 4.*upgrade"),
        (TEXT.replace('"pass"', '"fail"'), "the source 'f_.* was edited"),
        (TEXT.replace("128", "256"), "the variant 'v.* was edited"),
        (TEXT.replace('"sources"', '"kernels": {}, "sources"'), "'kernels' twice"),
        ("<<<<<<< ours\n[\n=======\n{\n>>>>>>> theirs\n", "merge conflict.*git show :3:./bad.lock"),
        (TEXT.replace('"sources": {', '"sources": {}, "x": {'), "the source of 'f_.* is missing"),
        (json.dumps({**json.loads(TEXT), "ninja": {}}), "a section for 'ninja': upgrade"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, complaint):
    (tmp_path / "bad.lock").write_text(text)
    with pytest.raises(sp.RecordingError, match=rf"bad\.lock: .*{complaint}"):
        lockfile.read(tmp_path / "bad.lock")


@settings(max_examples=25)
@given(
    *[st.sets(st.tuples(st.sampled_from("fg"), st.integers(0, 9)), min_size=1)] * 3, st.booleans()
)
def test_what_git_merged_is_read_whole_or_refused_with_the_way_out(
    tmp_path_factory, base, ours, theirs, diff3
):
    def recording(launched):
        return lockfile.merge(
            recording_of(name, launches=[Specialisation("", {"N": n}, {}, gpus=(90,))])
            for name, n in launched
        )

    folder = tmp_path_factory.mktemp("merge")
    for name, launched in (("base", base), ("ours", base | ours), ("theirs", base | theirs)):
        lockfile.write(recording(launched), folder / name)
    style = ["--diff3"] if diff3 else []
    subprocess.run(["git", "merge-file", *style, "ours", "base", "theirs"], cwd=folder)
    try:
        merged = lockfile.read(folder / "ours")
    except sp.RecordingError as error:
        assert "record" in str(error) and "--merge" in str(error)
    else:
        assert merged == recording(base | ours | theirs)


def test_a_conflict_between_added_variants_is_resolved(tmp_path):
    sides = [recording_of(launches=[Specialisation("", {"N": n}, {})]) for n in (1, 2)]
    for name, recording in (("base", recording_of()), ("ours", sides[0]), ("theirs", sides[1])):
        lockfile.write(recording, tmp_path / name)
    commands.run("git", "merge-file", "ours", "base", "theirs", cwd=tmp_path, status=1)
    assert lockfile.read(tmp_path / "ours") == lockfile.merge(sides)


def test_a_file_past_the_limit(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(lockfile.MAX_BYTES + 1)
    with pytest.raises(sp.RecordingError, match="larger than the limit"):
        lockfile.read(tmp_path / "huge")


def test_the_command_merges_files(tmp_path):
    other = recording_of("g")
    for name, recording in (("a", SAMPLE), ("b", other)):
        lockfile.write(recording, tmp_path / name)
    commands.cli("record", "-o", "all", "--merge", "a", "--merge", "b", cwd=tmp_path)
    assert lockfile.read(tmp_path / "all") == lockfile.merge([SAMPLE, other])


def test_a_file_that_is_no_recording_is_left_alone_and_nothing_runs(tmp_path):
    (tmp_path / "notes").write_text("mine")
    result = commands.cli("record", "-o", "notes", "--", "touch", "ran", cwd=tmp_path, status=1)
    assert "notes: it is no recording" in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_program_keeps_its_own_sitecustomize_and_its_status(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 7")
    program = ["python3", "-c", "import sitecustomize; exit(sitecustomize.MARK)"]
    result = commands.cli("record", "--", *program, path=[tmp_path], cwd=tmp_path, status=7)
    assert "launched no @triton.jit kernel" in result.stderr
    assert not (tmp_path / "kernels.lock").exists()


def test_run_without_a_recording_or_a_command():
    assert "sgl-prebuilt build" in commands.cli("run", "--", "true", status=1).stderr
    assert "-- python app.py" in commands.cli("run", status=1).stderr

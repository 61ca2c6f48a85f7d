"""What `freeze` reads, and what it writes of the user's own words and files."""

import json
import os
import re
import subprocess
import sys
import zipfile
from importlib.metadata import Distribution

import pytest
from hypothesis import given, settings, strategies as st

from sgl_prebuilt.capture import processes
from sgl_prebuilt.errors import RecordingError
from sgl_prebuilt.freezing import image, program, requirements, sources
from sgl_prebuilt.freezing.dockerfile import dockerfile
from sgl_prebuilt.freezing.job import Job
from sgl_prebuilt.freezing.output import Output
from sgl_prebuilt.freezing.request_file import read_requests
from sgl_prebuilt.freezing.traffic import FEATURES, Traffic
from sgl_prebuilt.freezing.unused import unused_patterns
from sgl_prebuilt.pack.artifacts import Artifact, Recipe
from sgl_prebuilt.pack.manifest import digest
from sgl_prebuilt.recording.artifacts.section import ArtifactSection
from support import commands

BODIES = [{"prompt": "é"}, {"messages": []}, {"url": "/own", "body": {"a": 1}}]
LINES = "\n".join(json.dumps(body, ensure_ascii=False) for body in BODIES)
seeded = settings(derandomize=True, deadline=None, max_examples=40)


@pytest.mark.parametrize(
    "data",
    [
        LINES.encode(),
        f"{LINES}\n\n".replace("\n", "\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        json.dumps(BODIES, indent=2).encode(),
        "\n".join(json.dumps(body, indent=2) for body in BODIES).encode(),
    ],
)
def test_requests_are_read_however_they_were_saved(tmp_path, data):
    (tmp_path / "r").write_bytes(data)
    assert [request[:2] for request in read_requests(tmp_path / "r")] == [
        ("/v1/completions", BODIES[0]),
        ("/v1/chat/completions", BODIES[1]),
        ("/own", {"a": 1}),
    ]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "has no requests"),
        ('{"prompt": "a"}\n{"prompt": }', "is not JSON: Expecting value: line 2"),
        ('{"prompt": "a"} 5', "request 2 of .* is no JSON object"),
        ('{"promt": "a"}', "has none of the keys messages, prompt"),
        ('{"url": "http://example.invalid/a", "body": {}}', "must be a path"),
        ('{"url": "/a\\r\\nHost: b", "body": {}}', "must be a path"),
        ('{"url": "/a", "method": "GET", "body": {}}', "only POST"),
    ],
)
def test_a_bad_request_is_named(tmp_path, text, complaint):
    (tmp_path / "r").write_text(text)
    with pytest.raises(ValueError, match=complaint):
        read_requests(tmp_path / "r")


@settings(seeded, max_examples=12)
@given(st.integers(0, 5), st.integers(32, 200_000))
def test_traffic_has_each_feature_alone_and_in_a_batch_and_fits_the_context(seed, context):
    traffic = Traffic(seed, context)
    traffic.features = [name for name, _ in traffic.each_feature()]
    waves = traffic.waves()
    for fields in FEATURES.values():
        assert any(sum(fields.items() <= r.body.items() for r in wave) > 1 for wave in waves)
    lone = [wave[0].body for wave in waves if len(wave) == 1]
    assert any("repetition_penalty" in body and body.get("echo") for body in lone)
    lengths = {len(request.body["prompt"]) for wave in waves for request in wave}
    assert min(lengths) == 1 and min(context // 4, 32768) <= max(lengths) <= context - 12


@seeded
@given(st.lists(st.text("a-= $`'\"\\\n#é"), max_size=4), st.booleans())
def test_the_commands_words_stay_text(words, has_secret):
    echo = [sys.executable, "-Sc", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    secret = ["--hf-token", "PLANTED", "--"] * has_secret
    entry, names = program.entry_point([*echo, *secret, *words])
    text = dockerfile(entry, {}, [], [], None, False)
    assert "PLANTED" not in text and names == ["HF_TOKEN"] * has_secret
    command = json.loads(text.splitlines()[-1].removeprefix("ENTRYPOINT "))
    env = {"HF_TOKEN": "PLANTED", "PATH": f"{os.path.dirname(sys.executable)}:/bin"}  # noqa: PTH120
    assert json.loads(subprocess.check_output(command, env=env)) == [*secret, *words]


def test_a_container_without_its_secrets_does_not_start():
    words = [
        "env",
        "HF_TOKEN=a1",
        "true",
        "--api_key",
        "b2",
        "c3",
        "--db=x://u:d4@h",
        "--max-tokens",
        "7",
    ]
    command, names = program.entry_point(words)
    assert names == ["HF_TOKEN", "API_KEY", "API_KEY_2", "LOGIN"]
    assert not any(secret in command[2] for secret in ("a1", "b2", "c3", "d4"))
    assert "--max-tokens 7" in command[2]
    assert subprocess.run(command, env=dict.fromkeys(names, "x")).returncode == 0
    assert subprocess.run(command, env=dict.fromkeys(names[1:], "x")).returncode != 0


@pytest.mark.parametrize(
    ("words", "variable"),
    [
        (["cd . && echo --api-key PLANTED; echo a"], "API_KEY"),
        (["echo --hf_token='PLANTED' --api-key $KEY"], "HF_TOKEN"),
        (["-c", 'DB_PASSWORD="PLANTED" A=1 true'], "DB_PASSWORD"),
        (["-H", "Authorization: Bearer PLANTED"], "AUTHORIZATION"),
        (['--config={"n": 1, "access_key": "PLANTED"}'], "ACCESS_KEY"),
        (["https://example.invalid/a?n=1&token=PLANTED&m=2"], "TOKEN"),
        (["--hf-token", "PLANTED", "-k", "model"], "HF_TOKEN"),
        (["-p", "x/PLANTED/Y"], "MY_SECRET"),
        (["--use-auth-token", "PLANTED"], "USE_AUTH_TOKEN"),
        (["--loader.password=PLANTED"], "LOADER_PASSWORD"),
        (["-hfToken", "PLANTED"], "HF_TOKEN"),
        (["authorization: token PLANTED"], "AUTHORIZATION"),
        (['{"key":"PLANTED","image_token": 5, "cache_key": null}'], "KEY"),
        (["x://PLANTED@db/a@b"], "LOGIN"),
    ],
)
def test_a_secret_inside_a_word_becomes_a_variable(monkeypatch, words, variable):
    values = {variable: "PLANTED/Y" if variable == "MY_SECRET" else "PLANTED"}
    monkeypatch.setattr(os, "environ", {"MY_SECRET": "PLANTED/Y"})
    command, names = program.entry_point(["printf", "%s\n", *words])
    assert names == [variable] and "PLANTED" not in command[2]
    assert subprocess.check_output(command, env=values, text=True).splitlines() == words


@pytest.mark.parametrize("quote", ["", "'", '"'])
def test_a_secret_stays_text_in_an_inline_script(quote):
    command, _ = program.entry_point(["sh", "-ec", f"printf %s --api-key={quote}PLANTED{quote} ."])
    key = "a$b 'c\" `d`"
    assert subprocess.check_output(command, env={"API_KEY": key}, text=True) == f"--api-key={key}."


@pytest.mark.parametrize(
    "text",
    ['{"api_keys": ["S1", "S2"]}', "a --api-keys S1 S2 --b", "x://u:S1@S2@db", f"a hf_{'S' * 34}"],
)
def test_no_part_of_a_secret_stays(text):
    assert "S" not in re.sub(r"\$\{\w+", "", program.entry_point(["a", text])[0][2])


def test_the_paths_of_this_machine_are_those_of_the_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = [f"--config={tmp_path}/c", f"cd {tmp_path}; {sys.executable} a", f"{tmp_path}2"]
    python = os.path.basename(sys.executable)  # noqa: PTH119
    assert program.entry_point(words)[0] == ["--config=/app/c", f"cd /app; {python} a", words[2]]


def test_a_file_with_a_secret_is_named_and_not_copied(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(requirements, "installed", dict)
    (tmp_path / "start").write_text("source .venv/bin/activate; . ./env.sh; python a.py")
    (tmp_path / "env.sh").write_text("export HF_TOKEN=PLANTED")
    (tmp_path / "a.py").write_text("key = 'a'")
    command = "numactl", "bash", "start"
    files = sources.files_of({"run": set(), "read": set(), "written": set()}, command, [])
    (staging := tmp_path / "out").mkdir()
    notes = image.gather(staging, command, {}, files, None)
    assert {file.name for file in (staging / "app").iterdir()} == {"start", "a.py"}
    assert [note.rpartition(" ")[2] for note in notes if "same values" not in note] == [
        *(str(tmp_path / "env.sh"), str(tmp_path / "start"), "numactl")
    ]


def test_an_option_that_only_sounds_secret_stays():
    words = ["python", "--no-auth", "a.py", "--max-token", "5", "-c", "sorted(x, key=len)"]
    words += ["--text-key", "prompt", "--auth", "none", "--ssl-key", os.devnull, "--use-auth", "-v"]
    assert program.entry_point(words) == (words, [])


def test_sources_are_found_through_scripts_and_through_imports_that_did_not_run(
    tmp_path, monkeypatch
):
    needed = {
        "start.sh": 'source ./env.sh; . "$(dirname "$0")/bin/more.sh"; python a.py < in.txt',
        "a.py": "def later():\n    import json, late\n    from pkg.sub import inner",
        "pkg/sub/inner.py": "from ..other import x",
        **dict.fromkeys(
            ["env.sh", "bin/more.sh", "late.py", "pkg/__init__.py", "pkg/other.py"], ""
        ),
    }
    others = ["in.txt", "unused.py", "kernels.lock", "sgl-prebuilt-run-1/generated.py"]
    for name, text in (needed | dict.fromkeys(others, "")).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    lock, generated = (tmp_path / name for name in others[2:])
    uses = {"run": {generated}, "read": {lock}, "written": set()}
    files = sources.files_of(uses, ["sh", "start.sh"], [lock])
    assert set(map(str, files.sources)) == needed.keys()
    assert files.others == [tmp_path / "in.txt"]


def test_a_daemon_ends_with_its_job(tmp_path):
    script = "setsid sh -c 'echo $$ > $0; exec sleep 600' $0 & while [ ! -s $0 ]; do :; done"
    job = Job(["sh", "-c", script, str(tmp_path / "pid")], os.environ, None)
    assert job.wait(60) == 0
    job.stop()
    assert processes.status(int((tmp_path / "pid").read_text()))[:1] in ([], [b"Z"])


def test_only_harmless_values_of_variables_are_written(monkeypatch):
    given = {"VLLM_USE_X": "1", "VLLM_API_KEY": "123", "VLLM_Y": "PLANTED", "OTHER": "1"}
    monkeypatch.setattr(os, "environ", given | {"PYTHONPATH": "src:/elsewhere"})
    assert program.variables_of() == ({"VLLM_USE_X": "1", "PYTHONPATH": "/app/src"}, ["VLLM_Y"])


@pytest.mark.parametrize("name", ["SGLPREBUILT_SGLANG", "SGL_PREBUILT_SGLANG"])
def test_the_image_has_the_sglang_plugin_if_the_recording_had(monkeypatch, name):
    monkeypatch.setattr(os, "environ", {name: "on"})
    assert program.variables_of() == ({"SGLPREBUILT_SGLANG": "1"}, [])
    monkeypatch.setattr(os, "environ", {name: "0"})
    assert program.variables_of() == ({}, [])


def install(site, name, version, origin=None):
    files = {f"{name}.py": "", f"__pycache__/{name}.pyc": ""}
    info = f"{name}-{version}.dist-info"
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files[f"{info}/WHEEL"] = (
        "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py2-none-any\nTag: py3-none-any\n"
    )
    files |= {f"{info}/direct_url.json": json.dumps({"url": origin})} if origin else {}
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    for path, text in files.items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(text)
    return name, Distribution.at(site / info)


def test_each_package_has_an_index_or_a_wheel(tmp_path):
    site = tmp_path / "site"
    packages = [install(site, "torch", "2.11.0+cu129"), install(site, "numpy", "2.0")]
    packages += [
        install(site, "patched", "1+ours"),
        install(site, "own", "1", "https://u:PLANTED@h/o"),
    ]
    requirements.write_requirements(dict(packages), tmp_path)
    assert (tmp_path / "requirements.txt").read_text().splitlines()[1:] == [
        "--extra-index-url https://download.pytorch.org/whl/cu129",
        "torch==2.11.0+cu129",
        "numpy==2.0",
        "./packages/patched-1+ours-py2.py3-none-any.whl",
        "./packages/own-1-py2.py3-none-any.whl",
    ]
    with zipfile.ZipFile(wheel := tmp_path / "packages/own-1-py2.py3-none-any.whl") as archive:
        assert {name.rpartition("/")[2] for name in archive.namelist()} == {
            "own.py",
            "METADATA",
            "WHEEL",
            "RECORD",
        }
    commands.python("-m", "pip", "install", "--no-index", "--target", tmp_path / "again", wheel)


def test_headers_stay_in_the_image_only_if_a_module_was_made_from_them(tmp_path):
    packages = dict([install(tmp_path, "torch", "2")])
    for name in ("torch/test/a", "torch/include/a.h", "torch/lib/a.a"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    headers = json.dumps({"torch/include/a.h": 64 * "0"}).encode()
    listing = Artifact("m", "k", "c++", recipe=Recipe([], {}, {}, digest(headers)))
    assert [
        unused_patterns(
            packages, {"native": ArtifactSection.of(module, [headers])} if module else {}
        )
        for module in (None, listing, Artifact("m", "k", "c++"))
    ] == [
        ["torch/test", "torch/include", "torch/lib/*.a"],
        ["torch/test", "torch/lib/*.a"],
        ["torch/test"],
    ]


def test_no_file_of_the_users_is_replaced_or_removed(tmp_path):
    def publish(files):
        for name, text in files.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).write_text(text)
        Output(folder).publish(staging, "")
        found = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".json")
        return {file.name: file.read_text() for file in found}

    (folder := tmp_path / "out").mkdir()
    (folder / "requirements.txt").write_text("mine")
    with pytest.raises(RecordingError, match=r"requirements\.txt was not written by `freeze`"):
        Output(folder)
    (folder / "requirements.txt").rename(folder / "notes")
    staging = tmp_path / "first"
    publish({"Dockerfile": "1", "app/a.py": "1\n", "app/b.py": "1", "app/c.py": "1"})
    (folder / "Dockerfile").write_text("edited")
    (folder / "app/a.py").write_bytes(b"1\r\n")  # as git may check it out
    (folder / "app/b.py").write_text("edited")
    staging = tmp_path / "second"
    assert publish({"Dockerfile": "2", "app/a.py": "2"}) == {
        **{"notes": "mine", "Dockerfile": "edited", "b.py": "edited"},
        **{"Dockerfile.new": "2", "a.py": "2"},
    }
    assert publish({"Dockerfile": "3"})["Dockerfile.new"] == "3"
    (folder / "Dockerfile.new").write_text("merged")
    assert publish({"Dockerfile": "4"}).items() >= {
        *(("Dockerfile.new", "merged"), ("Dockerfile.new.new", "4"))
    }


@pytest.mark.parametrize(
    ("source", "complaint"),
    [("print('last words'); exit(4)", "status 4\n  | last words"), ("", "compiled nothing")],
)
def test_a_command_that_fails_or_compiles_nothing_is_explained(tmp_path, source, complaint):
    freeze = "freeze", "-o", tmp_path / "frozen", "--", sys.executable, "-c", source
    assert complaint in commands.cli(*freeze, env={"TMPDIR": str(tmp_path)}, status=1).stderr

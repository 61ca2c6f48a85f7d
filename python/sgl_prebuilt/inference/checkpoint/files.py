"""Finds a checkpoint's folder, and reads its JSON files and tensors."""

import json
import os
import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.memory import is_out_of_memory

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")
_MAX_TEXT_BYTES = 64 * 2**20


def locate(model: str | Path, *, weights: bool = True) -> Path:
    """The folder of a checkpoint. A hub name is downloaded only if its cache is incomplete."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if (
        path.exists()
        or isinstance(model, Path)
        or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model)
    ):
        raise CheckpointError(f"{model} is not a folder, nor a hub name such as org/model")
    return _cached(model) or _download(model, _WEIGHT_PATTERNS if weights else ())


def read_text(path: Path) -> str:
    with _reading(path):
        text = path.read_text("utf-8-sig")
    if "\0" in text:  # a sign of UTF-16
        raise CheckpointError(f"{path} is not UTF-8 text: it has NUL bytes; save it as UTF-8")
    return text


def read_json_text(path: Path) -> str:
    """JSON may be in any of the encodings that `json.loads` takes."""
    with _reading(path):
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not os.path.lexists(path):  # a broken link is an error
        return {}
    try:
        fields = json.loads(read_json_text(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON (is it truncated?): {error}") from error
    if not isinstance(fields, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return fields


def weight_files(folder: Path) -> list[Path]:
    for name in _WEIGHT_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            shards = read_json(index).get("weight_map")
            if not isinstance(shards, dict) or not all(map(_is_file_name, shards.values())):
                raise CheckpointError(f"{index}: weight_map must map tensors to files beside it")
            files = [folder / shard for shard in sorted(set(shards.values()))]
            if missing := [file.name for file in files if not file.is_file()]:
                raise CheckpointError(f"{folder} lacks the shards {', '.join(missing):.300}")
            return files
    others = [file.name for file in folder.glob("*.safetensors")]
    hint = f"; if {others[0]} has all the weights, rename it" if len(others) == 1 else ""
    raise CheckpointError(
        f"{folder} has no {' or '.join(_WEIGHT_FILES)}, nor an index of shards{hint}"
    )


def read_tensors(
    folder: Path, wanted: Callable[[str], object] | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor of the checkpoint whose name is wanted, on the CPU, one at a time."""
    for file in weight_files(folder):
        try:
            if file.suffix == ".safetensors":
                with safe_open(file, framework="pt") as tensors:
                    for name in filter(wanted, tensors.keys()):
                        yield name, tensors.get_tensor(name)
            else:
                state = torch.load(file, map_location="cpu", weights_only=True)
                yield from ((name, state[name]) for name in filter(wanted, state.keys()))
                del state  # before the next shard is read
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, OSError, EOFError) as error:
            if is_out_of_memory(error):
                raise
            raise CheckpointError(
                f"{file} is truncated or damaged, or is a Git LFS pointer: {error}"
            ) from error


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        if path.stat().st_size > _MAX_TEXT_BYTES:
            raise CheckpointError(f"{path} is larger than the limit of {_MAX_TEXT_BYTES} bytes")
        yield
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from error


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and "/" not in name


def _cached(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        weight_files(folder)
    except (CheckpointError, ValueError):
        return None
    return folder if (folder / "tokenizer.json").exists() else None


def _download(name: str, weight_patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        # Weights come last, so that a snapshot that has them has the small files too.
        small = ["*.json", "*.jinja"]
        folder = Path(snapshot_download(name, allow_patterns=small, ignore_patterns="*/*.json"))
        for weights in weight_patterns:
            folder = Path(snapshot_download(name, allow_patterns=weights, ignore_patterns="*/*"))
            if any(folder.glob(weights)):
                break
    except Exception as error:  # the hub's errors, and those of whichever HTTP client it uses
        raise CheckpointError(
            f"{name} is not a folder here, and downloading it from the hub failed: {error}"
        ) from error
    return folder

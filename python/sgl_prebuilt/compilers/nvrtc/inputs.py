"""The facts of a compilation by NVRTC, which cannot list the headers that it reads."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from sgl_prebuilt._shared.privacy import holds_home
from sgl_prebuilt.capture.requests import Made, Request
from sgl_prebuilt.capture.values import opaque
from sgl_prebuilt.errors import UnsupportedError

KIND = "nvrtc"
_INCLUDE = re.compile(rb'(?:#\s*include(?:_next)?\b|__has_include\s*\()\s*(?:["<]([^">\n]+)[">])?')
_TEXT_OR_COMMENT = re.compile(rb'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_WITH_A_PATH = re.compile(r"(-I|--include-path|-include|--pre-include)\s*=?\s*(.*)")
#: A folder with one of these holds the toolkit's headers, and perhaps others too.
_OF_THE_TOOLKIT = "cuda_runtime.h", "cuda_fp16.h", "cuda/std/cstddef", "crt/host_defines.h"
_NOTICE = re.compile(rb"Copyright.*NVIDIA|Part of (the LLVM Project|libcu\+\+)")


def facts_of(
    sources: Sequence[str], options: Iterable[str], pinned: Path | None = None
) -> tuple[dict[str, str], str]:
    """Also why it cannot be served, if it cannot. The headers under `pinned` go by its version."""
    flags, folders, texts = [], [], [source.encode() for source in sources]
    for option in (words := map(str.strip, options)):
        if not (found := _WITH_A_PATH.fullmatch(option)):
            flags.append(option)
        elif "include" not in found[1] or "path" in found[1]:
            folders.append(Path(found[2] or next(words, "")))
        else:
            texts.append(os.fsencode(f'#include "{found[2] or next(words, "")}"'))
            flags.append(f"-include {len(texts)}")
    own = [at for at in folders if not (pinned and at.is_relative_to(pinned))]
    facts = {"the source": opaque(repr(sources)), "the options": opaque(repr(flags))}
    try:
        return facts | {"a header": opaque(repr(_headers(texts, own)))}, ""
    except UnsupportedError as error:
        return facts, str(error)


def gpus_in(options: Iterable[str]) -> list[int]:
    return sorted({*map(int, re.findall(r"\b(?:sm|compute)_(\d+)", " ".join(options)))})


def made(request: Request, files: dict[str, bytes], **fields: object) -> Made:
    """Debug information and assertions name their files."""
    if any(map(holds_home, files.values())):
        return request.refused("its code holds a path in the home folder")
    return request.refused(request.obstacle) if request.obstacle else request.made(files, **fields)


def _is_the_toolkits(text: bytes, folder: Path) -> bool:
    """As for native modules, such a header is not compared."""
    is_there = any((folder / name).exists() for name in _OF_THE_TOOLKIT)
    return is_there and bool(_NOTICE.search(text[:2000]))


def _included(text: bytes) -> list[str]:
    joined = re.sub(rb"\\\r?\n", b"", text)
    names = _INCLUDE.findall(_TEXT_OR_COMMENT.sub(lambda found: found[1] or b" ", joined))
    if not all(names):
        raise UnsupportedError("it includes a header whose name is a macro")
    return list(map(os.fsdecode, names))


def _headers(sources: Sequence[bytes], folders: Sequence[Path]) -> list[str]:
    """A digest of each file that an `#include` may lead to, whether or not an `#if` skips it."""
    digests, seen = [], set()
    waiting: list[tuple[bytes, Path]] = [(text, Path()) for text in sources]
    while waiting:
        text, beside = waiting.pop()
        for name, folder in product(_included(text), (beside, *folders)):
            with suppress(OSError):
                if (place := ((file := folder / name).parent.resolve(), file.name)) not in seen:
                    seen.add(place)
                    if not _is_the_toolkits(header := file.read_bytes(), folder):
                        waiting.append((header, file.parent))
                        digests.append(f"{file.name} {opaque(header)}")
    return digests

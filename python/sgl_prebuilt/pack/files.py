"""Reads the files of a wheel or a folder, without trusting their sizes."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

from sgl_prebuilt._shared.messages import shorten
from sgl_prebuilt.errors import PackError

File = Path | zipfile.Path

#: For what is parsed as text. Parsing takes many times the memory of the text itself.
MAX_TEXT_BYTES = 16 * 2**20
MAX_BINARY_BYTES = 128 * 2**20


def chunks(file: File) -> Iterator[bytes]:
    """One large read would unpack all that an archive holds, whatever size it has declared."""
    with file.open("rb") as stream:
        while chunk := stream.read(2**16):
            yield chunk


def read_at_most(file: File, limit: int) -> bytes:
    data = bytearray()
    for chunk in chunks(file):
        data += chunk
        if len(data) > limit:
            raise PackError(shorten(f"{file} is too large: the limit is {limit} bytes"))
    return bytes(data)

"""Decodes the images that requests carry inline. URLs are never fetched, nor paths opened."""

import base64
import io
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGES = 8  # in one prompt
MAX_IMAGE_BYTES = 16 * 2**20
MAX_PIXELS = 40_000_000
# Only these, since some of Pillow's other decoders start external programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_INLINE = "give the image inline, as base64 or a data: URL; URLs and paths are not opened"


def inline_images(given: Any) -> list[bytes]:
    """The bytes of each image file in one prompt's `image_data`."""
    items = given if isinstance(given, list | tuple) else [] if given is None else [given]
    if len(items) > MAX_IMAGES:
        raise ValueError(f"a prompt takes at most {MAX_IMAGES} images, got {len(items)}")
    return [_file_of(item) for item in items]


def open_image(data: bytes) -> "Image":
    from PIL import Image, ImageOps

    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise ValueError(f"the image has more than the limit of {MAX_PIXELS} pixels") from None
    except Exception:  # Pillow's decoders raise many kinds of exception
        raise ValueError(f"the image is not a {', '.join(_FORMATS)} file; {_INLINE}") from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"the image has more than the limit of {MAX_PIXELS} pixels")
    try:
        return ImageOps.exif_transpose(image)
    except Exception as error:
        raise ValueError(f"the image is damaged or truncated: {error}") from None


def _file_of(item: Any) -> bytes:
    if isinstance(item, Mapping):
        item = item.get("url")
    if isinstance(item, str):
        item = _decode(item)
    if not isinstance(item, bytes):
        raise TypeError(f"an image must be a string, got {type(item).__name__}; {_INLINE}")
    if len(item) > MAX_IMAGE_BYTES:
        raise ValueError(f"the image has {len(item)} bytes, and the limit is {MAX_IMAGE_BYTES}")
    return item


def _decode(text: str) -> bytes:
    header = re.match(r"\s*data:[^,]{0,200};base64,", text, re.IGNORECASE)
    payload = "".join(text[header.end() if header else 0 :].split()).rstrip("=")
    try:
        return base64.b64decode(payload + "=" * (-len(payload) % 4), b"-_", validate=True)
    except ValueError:
        raise ValueError(f"{text[:40]!r} is not base64: {_INLINE}") from None

"""A user's own requests: JSON objects, one after another or in a list."""

import json
import re
from pathlib import Path
from typing import Any

from sgl_prebuilt.freezing.traffic import CHAT, COMPLETIONS, EMBEDDINGS, Request

MAX_BYTES = 256 * 2**20
#: The route of a body that comes with none, by the first of these keys that it has.
_ROUTES = {
    "messages": CHAT,
    "prompt": COMPLETIONS,
    "input": EMBEDDINGS,
    **dict.fromkeys(("text", "input_ids"), "/generate"),
}
_SPACE = re.compile(r"[\s\ufeff]*")


def read_requests(path: Path) -> list[Request]:
    """Each is a body, or has a `url` and a `body`, as a line of OpenAI's batch files does."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_BYTES} bytes")
    data, found, decoder = path.read_bytes(), [], json.JSONDecoder()
    try:
        text, end = data.decode(json.detect_encoding(data)), 0
        while (end := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            value, end = decoder.raw_decode(text, end)
            found += value if isinstance(value, list) else [value]
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not found:
        raise ValueError(f"{path} has no requests")
    return [_request(value, f"request {n} of {path}") for n, value in enumerate(found, 1)]


def _request(value: Any, label: str) -> Request:
    if not isinstance(value, dict):
        raise ValueError(f"{label} is no JSON object")
    body = value.get("body", value)
    if not isinstance(body, dict):
        raise ValueError(f"the body of {label} is no JSON object")
    if "body" in value and str(value.get("method", "POST")).upper() != "POST":
        raise ValueError(f"{label} has the method {value['method']}, and only POST is sent")
    given = value.get("url") if "body" in value else None
    route = given or next((route for key, route in _ROUTES.items() if key in body), None)
    if not route:
        raise ValueError(
            f'{label} has none of the keys {", ".join(_ROUTES)}. Write {{"url": PATH, "body": ...}}'
        )
    if not isinstance(route, str) or not re.fullmatch(r"/[!-~]*", route):
        raise ValueError(f"the url of {label} must be a path, such as {CHAT}")
    return Request(route, body, label)

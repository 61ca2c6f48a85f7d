"""What the front end and a worker say to each other."""

from typing import Any, NamedTuple

from sgl_prebuilt.inference.sampling_params import SamplingParams
from sgl_prebuilt.serving.transport.parcels import Parcel


class Start(NamedTuple):
    engine_arguments: dict[str, Any]
    #: The workers on its device, itself included.
    sharers: int


class ImageParcel(NamedTuple):
    parcel: Parcel
    positions: list[int]
    digest: int


class Submit(NamedTuple):
    key: int
    ids: list[int]
    params: SamplingParams
    max_new_tokens: int
    images: ImageParcel | None


class Abort(NamedTuple):
    key: int


class Ready(NamedTuple):
    cache_tokens: int
    prefill: str


class CannotStart(NamedTuple):
    reason: str


class Acknowledge(NamedTuple):
    name: int


class Rejected(NamedTuple):
    key: int
    reason: str


#: (key, new ids, new text, finish reason, cached tokens). Plain, as it is pickled in bulk.
Delta = tuple[int, list[int], str, dict[str, Any] | None, int]


class Progress(NamedTuple):
    deltas: list[Delta]
    used_pages: int

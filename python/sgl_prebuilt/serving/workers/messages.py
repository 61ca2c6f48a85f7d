"""The messages between the front end and a worker."""

from array import array
from typing import Any, NamedTuple

from sgl_prebuilt.inference.requests.intake import CheckedPrompt
from sgl_prebuilt.inference.requests.logprobs import TokenScore
from sgl_prebuilt.inference.requests.sampling_params import SamplingParams
from sgl_prebuilt.serving.transport.parcels import Parcel


class Start(NamedTuple):
    engine_arguments: dict[str, Any]
    #: The number of workers on its device, including itself.
    engine_count: int


class ImageParcel(NamedTuple):
    parcel: Parcel
    positions: list[int]
    digest: int


class Job(NamedTuple):
    """A checked prompt. Its ids are an array, since pickling a long list would hold the GIL."""

    ids: "array[int]"
    params: SamplingParams
    max_new_tokens: int

    @classmethod
    def of(cls, checked: CheckedPrompt) -> "Job":
        return cls(array("i", checked.ids), checked.params, checked.max_new_tokens)


class Submit(NamedTuple):
    key: int
    job: Job
    images: ImageParcel | None = None


class Abort(NamedTuple):
    key: int


class Ping(NamedTuple):
    """A worker sends it back between two steps."""


class Flush(NamedTuple):
    """Asks a worker to empty its prefix cache."""


class Flushed(NamedTuple):
    done: bool


class Ready(NamedTuple):
    cache_tokens: int
    prefill: str


class CannotStart(NamedTuple):
    reason: str


class Acknowledge(NamedTuple):
    """The worker has finished with a Parcel, or has handled an UnmapPool."""

    name: int


class Rejected(NamedTuple):
    key: int
    reason: str
    #: The HTTP status for the client.
    status: int = 503


#: The prompt's scores, which come only once, and those of the new ids.
NewScores = tuple[list[TokenScore], list[TokenScore]]
#: (key, new ids, new text, finish reason, cached tokens, scores). A plain tuple pickles faster.
Delta = tuple[int, list[int], str, dict[str, Any] | None, int, NewScores | None]


class Progress(NamedTuple):
    deltas: list[Delta]
    used_pages: int

"""What a generation route does: read its own format of request, and write its own of answer."""

from abc import ABC, abstractmethod
from typing import Any

from sgl_prebuilt.inference.intake import Intake
from sgl_prebuilt.serving.fields import Fields
from sgl_prebuilt.serving.generation import Output


class Exchange(ABC):
    """One request. Its constructor takes from `fields` all but the keys that every route has."""

    #: As `normalise` takes them.
    prompt: Any = None
    input_ids: Any = None
    sampling_params: Any = None
    image_data: Any = None

    @abstractmethod
    def __init__(self, fields: Fields, intake: Intake, model: str) -> None: ...

    @abstractmethod
    def answer(self, outputs: list[Output], batched: bool) -> Any: ...

    @abstractmethod
    def events(self, output: Output, batched: bool) -> list[Any]:
        """For an output that has grown."""

    def last_events(self, outputs: list[Output]) -> list[Any]:
        return []

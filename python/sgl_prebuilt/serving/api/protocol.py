"""The base classes of a generation route: `Body` parses a request, `Writer` makes the answer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo, model_validator

from sgl_prebuilt.inference.requests.intake import Intake
from sgl_prebuilt.inference.requests.prompts import Prompts
from sgl_prebuilt.serving.api.extra_keys import ExtraKeys
from sgl_prebuilt.serving.generation import Output


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("true and false are not numbers")
    return value


#: As in SGLang, 16.0 and "16" are 16.
Integer = Annotated[int, BeforeValidator(_refuse_bool)]
Number = Annotated[float, BeforeValidator(_refuse_bool)]


class Object(BaseModel):
    """A JSON object in a request. Undeclared keys go to the `ExtraKeys` in pydantic's context."""

    model_config = ConfigDict(extra="allow")
    #: Its path in the request, for error messages.
    path: ClassVar[str] = ""

    @model_validator(mode="after")
    def _check_extra_keys(self, info: ValidationInfo) -> Any:
        if self.model_extra:
            assert isinstance(info.context, ExtraKeys)
            info.context.check(self.model_extra, self.path)
        return self


class Inputs(NamedTuple):
    """The arguments of `normalise`. It validates them, so the routes declare them as Any."""

    prompt: Any = None
    input_ids: Any = None
    sampling_params: Any = None
    image_data: Any = None
    #: Its keywords for log-probabilities.
    logprobs: Mapping[str, Any] = {}


class Writer(ABC):
    """Writes one request's answer."""

    @abstractmethod
    def answer(self, outputs: list[Output], batched: bool) -> Any: ...

    @abstractmethod
    def events(self, output: Output, batched: bool) -> list[Any]:
        """The server-sent events for an output that has new tokens."""

    def last_events(self, outputs: list[Output]) -> list[Any]:
        return []


class Body(Object):
    """The keys that every route has."""

    model: Any = None
    stream: bool | None = None
    rid: Any = None
    routed_dp_rank: Any = None
    data_parallel_rank: Any = None

    @abstractmethod
    def inputs(self, intake: Intake, extra_keys: ExtraKeys) -> Inputs: ...

    @abstractmethod
    def writer(self, model: str, prompts: Prompts, intake: Intake) -> Writer: ...

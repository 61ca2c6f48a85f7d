"""What a generation route does: read its own format of request, and write its own of answer."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo, model_validator

from sgl_prebuilt.inference.requests.intake import Intake
from sgl_prebuilt.serving.api.fields import Leftovers
from sgl_prebuilt.serving.generation import Output


def _no_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("true and false are not numbers")
    return value


#: As in SGLang, 16.0 and "16" are 16.
Whole = Annotated[int, BeforeValidator(_no_flag)]
Real = Annotated[float, BeforeValidator(_no_flag)]


class Object(BaseModel):
    """A JSON object in a request. The `Leftovers` in the context judge its other keys."""

    model_config = ConfigDict(extra="allow")
    #: How errors name it.
    place: ClassVar[str] = ""

    @model_validator(mode="after")
    def _judge_leftovers(self, info: ValidationInfo) -> Any:
        if self.model_extra:
            assert isinstance(info.context, Leftovers)
            info.context.judge(self.model_extra, self.place)
        return self


class Inputs(NamedTuple):
    """As `normalise` takes them. It checks them, so the routes' models leave them as Any."""

    prompt: Any = None
    input_ids: Any = None
    sampling_params: Any = None
    image_data: Any = None


class Writer(ABC):
    """Writes one request's answer."""

    @abstractmethod
    def answer(self, outputs: list[Output], batched: bool) -> Any: ...

    @abstractmethod
    def events(self, output: Output, batched: bool) -> list[Any]:
        """For an output that has grown."""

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
    def inputs(self, intake: Intake, leftovers: Leftovers) -> Inputs: ...

    @abstractmethod
    def writer(self, model: str) -> Writer: ...

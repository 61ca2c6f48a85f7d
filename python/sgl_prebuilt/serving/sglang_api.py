"""SGLang's /generate."""

from typing import Any

from sgl_prebuilt.inference.intake import Intake
from sgl_prebuilt.serving.fields import Fields
from sgl_prebuilt.serving.generation import Output
from sgl_prebuilt.serving.protocol import Exchange


class Generate(Exchange):
    def __init__(self, fields: Fields, intake: Intake, model: str) -> None:
        self.prompt, self.input_ids = fields.take("text"), fields.take("input_ids")
        if (self.prompt is None) == (self.input_ids is None):
            raise ValueError("give either text or input_ids, and not both")
        self.sampling_params = fields.take("sampling_params")
        self.image_data = fields.take("image_data")

    def answer(self, outputs: list[Output], batched: bool) -> Any:
        return [_result(output) for output in outputs] if batched else _result(outputs[0])

    def events(self, output: Output, batched: bool) -> list[Any]:
        return [{**_result(output), "index": output.index} if batched else _result(output)]


def _result(output: Output) -> dict[str, Any]:
    return {
        "text": output.text,
        "output_ids": output.ids,
        "meta_info": {
            "id": output.id,
            "finish_reason": output.finish_reason,
            "prompt_tokens": output.prompt_tokens,
            "completion_tokens": len(output.ids),
            "cached_tokens": output.cached_tokens,
            "dp_rank": output.rank,
            "e2e_latency": output.latency,
        },
    }

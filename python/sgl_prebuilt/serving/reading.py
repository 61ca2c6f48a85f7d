"""Turns a request's bytes into checked prompts. Any thread or process may do this."""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from pydantic import ValidationError

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.requests.intake import Intake
from sgl_prebuilt.inference.requests.prompts import Prompt, Prompts, check_rank, normalise
from sgl_prebuilt.serving.api.fields import Leftovers
from sgl_prebuilt.serving.api.openai_requests import Chat, Completion
from sgl_prebuilt.serving.api.protocol import Body, Writer
from sgl_prebuilt.serving.api.sglang import Generate
from sgl_prebuilt.serving.errors import Refusal
from sgl_prebuilt.serving.workers.messages import Job

ROUTES: dict[str, type[Body]] = {
    "/generate": Generate,
    "/v1/completions": Completion,
    "/v1/chat/completions": Chat,
}
MAX_REQUEST_IMAGES = 64
#: A worker compares the stop strings with a stream's text at every report.
MAX_STOPS, MAX_STOP_LENGTH = 64, 256
#: Over the prompts of a batch, which each may have their own.
MAX_REQUEST_STOP_IDS = 2**18
#: Every event of a stream repeats it.
MAX_RID_LENGTH = 1024
_UNDERSTOOD = frozenset({"content", "include_usage"}).union(
    *(route.model_fields for route in ROUTES.values())
)


class Rules(NamedTuple):
    model: str
    dp_size: int
    max_batch_size: int
    refuse_unknown_keys: bool


class Unread(NamedTuple):
    path: str
    body: bytes
    rank_header: str | None


class Asked(NamedTuple):
    writer: Writer
    #: One with images is still a Prompt: only the vision tower can finish checking it.
    prompts: list[Job | Prompt]
    ids: list[str]
    rank: int | None
    batched: bool
    stream: bool
    ignored_keys: list[str]


@contextmanager
def blaming_client(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise Refusal(400, _describe(error)) from None
    except (ValueError, TypeError, OverflowError, CheckpointError) as error:
        raise Refusal(400, f"{prefix}{error}") from None
    except RecursionError:
        raise Refusal(400, "the body is nested too deeply") from None
    except MemoryError:
        raise Refusal(413, "the server has too little memory to read this body") from None
    except torch.OutOfMemoryError:
        raise Refusal(503, "the GPU has no memory left for the images; try again") from None


def read(unread: Unread, intake: Intake, rules: Rules) -> Asked:
    leftovers = Leftovers(_UNDERSTOOD, strict=rules.refuse_unknown_keys)
    with blaming_client():
        body = ROUTES[unread.path].model_validate(_parse(unread.body), context=leftovers)
        if isinstance(body.model, str) and body.model.startswith(f"{rules.model}:"):
            raise ValueError(f"model = {body.model!r} names a LoRA adapter, which is not supported")
        inputs = body.inputs(intake, leftovers)
        _check_batch(inputs.input_ids if inputs.prompt is None else inputs.prompt, rules)
        header = _header_rank(unread.rank_header, rules.dp_size)
        prompts = normalise(
            inputs.prompt,
            inputs.input_ids,
            inputs.sampling_params,
            image_data=inputs.image_data,
            routed_dp_rank=body.routed_dp_rank if header is None else header,
            data_parallel_rank=body.data_parallel_rank,
            dp_size=rules.dp_size,
        )
        _check_prompts(prompts)
        ids = _request_ids(body.rid, prompts)
    checked = []
    for index, prompt in enumerate(prompts.items):
        with blaming_client(f"prompt {index}: " if prompts.batched else ""):
            checked.append(_check(prompt, intake))
    writer, rank = body.writer(rules.model), prompts.items[0].rank
    ignored = sorted(leftovers.ignored)
    return Asked(writer, checked, ids, rank, prompts.batched, bool(body.stream), ignored)


def _parse(body: bytes) -> dict[str, Any]:
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise TypeError(f"the body must be a JSON object, got {json.dumps(parsed)[:100]}")
    return parsed


def _describe(error: ValidationError) -> str:
    first = error.errors(include_url=False, include_input=False)[0]
    if first["type"] == "value_error" and "not supported" in first["msg"]:  # it names its key
        return str(first["ctx"]["error"])
    problem = "must be a JSON object" if first["type"] == "model_type" else first["msg"]
    place = ".".join(map(str, first["loc"])) or "the body"
    return f"{place}: {problem.removeprefix('Value error, ')}"


def _check(prompt: Prompt, intake: Intake) -> Job | Prompt:
    # Even with images, so that the tower's one thread never meets a text that is too long.
    (checked,) = intake.check(Prompts([prompt._replace(images=[])], batched=False))
    return prompt if prompt.images else Job.of(checked)


def _check_batch(given: Any, rules: Rules) -> None:
    limit = rules.max_batch_size
    if isinstance(given, list) and len(given) > limit and isinstance(given[0], str | list):
        raise ValueError(f"the batch has {len(given)} prompts, and the limit is {limit}")


def _check_prompts(prompts: Prompts) -> None:
    if not prompts.items:
        raise ValueError("the batch is empty")
    if sum(len(item.images) for item in prompts.items) > MAX_REQUEST_IMAGES:
        raise ValueError(f"a request takes at most {MAX_REQUEST_IMAGES} images")
    if sum(map(len, {item.params.stop_token_ids for item in prompts.items})) > MAX_REQUEST_STOP_IDS:
        raise ValueError(f"a request takes at most {MAX_REQUEST_STOP_IDS} stop_token_ids")
    for stops in (item.params.stop for item in prompts.items):
        if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
            raise ValueError(
                f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters"
            )


def _header_rank(header: str | None, dp_size: int) -> int | None:
    if header is None:
        return None
    rank = int(header) if re.fullmatch(r"-?[0-9]{1,9}", header) else header
    return check_rank("X-Data-Parallel-Rank", rank, dp_size)


def _request_ids(rid: Any, prompts: Prompts) -> list[str]:
    count = len(prompts.items)
    if rid is None:
        return [uuid.uuid4().hex for _ in range(count)]
    given = rid if isinstance(rid, list) and len(rid) == count else [rid]
    if not all(isinstance(item, str) for item in given):
        raise TypeError(f"rid must be a string, or a list of {count} of them")
    if any(len(item) > MAX_RID_LENGTH for item in given):
        raise ValueError(f"rid takes at most {MAX_RID_LENGTH} characters")
    numbered = isinstance(rid, str) and prompts.batched
    return [f"{rid}_{index}" for index in range(count)] if numbered else given

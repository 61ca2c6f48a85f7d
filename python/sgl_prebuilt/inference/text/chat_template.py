"""Renders a checkpoint's chat template, which is untrusted code, in Jinja's sandbox."""

import json
import os
import reprlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.checkpoint.files import read_text
from sgl_prebuilt.inference.checkpoint.json_fields import JsonFields, read_settings

#: Arguments of transformers' `apply_chat_template`, which a template would silently ignore.
_UNSUPPORTED_OPTIONS = (
    "chat_template",
    "continue_final_message",
    "return_assistant_tokens_mask",
    "sanitize_control_tokens",
    "tokenizer_kwargs",
    "truncation",
)


def read_chat_templates(folder: Path, tokenizer_config: JsonFields) -> dict[str, str]:
    """The templates by name. If there are .jinja files, those in JSON files are ignored."""
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if os.path.lexists(folder / "chat_template.jinja"):
        files.setdefault("default", folder / "chat_template.jinja")
    if files:
        return {name: read_text(path) for name, path in files.items()}
    source = tokenizer_config
    if not source.fields.get("chat_template"):
        source = read_settings(folder / "chat_template.json", optional=True)
    named = source.fields.get("chat_template") or {}
    if isinstance(named, str):
        named = {"default": named}
    elif isinstance(named, list) and all(isinstance(item, dict) for item in named):
        named = {str(item.get("name")): item.get("template") for item in named}
    if not isinstance(named, dict) or not all(isinstance(text, str) for text in named.values()):
        source.refuse("chat_template", "it must be a template, or a list of named ones")
    return named


class ChatTemplate:
    def __init__(self, source: str) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
        try:
            self._template = environment.from_string(source)
        except TemplateError as error:
            raise CheckpointError(f"the model's chat template is not valid: {error}") from error

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        if not isinstance(messages, list | tuple) or not messages:
            raise ValueError("messages must be a non-empty list of {'role': ..., 'content': ...}")
        for message in messages:
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                got = reprlib.repr(message)
                raise ValueError(f"each message must be a dict with a role, got {got}")
        for name in _UNSUPPORTED_OPTIONS:
            if variables.get(name):
                raise ValueError(f"{name} is not supported")
        # Clients send null for an absent key, but templates test whether the key exists.
        messages = [{k: v for k, v in m.items() if v is not None} for m in messages]
        try:
            return self._template.render(
                {"tools": None, "documents": None, **variables}, messages=messages
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refused these messages: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (as the base class declares it)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which the model never saw."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)

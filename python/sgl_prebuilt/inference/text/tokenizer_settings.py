"""Applies the files beside tokenizer.json to its tokenizer, as transformers does."""

import logging
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.checkpoint.json_fields import JsonFields, read_settings

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_FORCED_CLEAN_UP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
#: The special tokens that a `tokenizer_class` implies.
_CLASS_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "GemmaTokenizer": {
        f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")
    },
}
#: For these, transformers follows tokenizer.json even if the class is given as LlamaTokenizer.
_MISTRAL_TYPES = ("mistral", "ministral")


def apply_settings(
    tokenizer: tokenizers.Tokenizer, folder: Path, config: JsonFields
) -> dict[str, str]:
    """Returns the special tokens that have names, such as `eos_token`."""
    family = str(config.fields.get("tokenizer_class")).removesuffix("Fast")
    model_type = read_settings(folder / "config.json", optional=True).fields.get("model_type")
    if family == "LlamaTokenizer":
        if not getattr(tokenizer.model, "byte_fallback", False):
            family = ""  # a byte-level tokenizer under the wrong name
        elif model_type not in _MISTRAL_TYPES:
            _use_llama_spaces(tokenizer, config)
    if model_type in _MISTRAL_TYPES and config.flag("fix_mistral_regex"):
        logging.getLogger("sgl_prebuilt").warning(
            "%s: not using fix_mistral_regex: text is split as tokenizer.json says", config.origin
        )
    _refuse_unsupported(tokenizer, config, family)
    implied = _CLASS_TOKENS.get(family, {})
    named, listed = _special_tokens(folder, config, implied)
    _add_tokens(tokenizer, folder, config, named, listed)
    tokenizer.encode_special_tokens = config.flag("split_special_tokens")
    _warn_of_overruled_flags(tokenizer, config, named)
    return {name: token.content for name, token in named.items()}


def _use_llama_spaces(tokenizer: tokenizers.Tokenizer, config: JsonFields) -> None:
    """LlamaTokenizer takes its leading-space rule from the config, not from tokenizer.json."""
    prefixed = config.flag("add_prefix_space", True)
    scheme = "never" if not prefixed else "always" if config.flag("legacy") else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefixed))])
    # Added tokens are matched in their normalised form, which has just changed.
    tokenizer.add_tokens(list(tokenizer.get_added_tokens_decoder().values()))


def _refuse_unsupported(tokenizer: tokenizers.Tokenizer, config: JsonFields, family: str) -> None:
    if config.fields.get("fast_tokenizer_files"):
        config.refuse("fast_tokenizer_files", "only tokenizer.json is read")
    if config.flag("sanitize_control_tokens"):
        config.refuse("sanitize_control_tokens", "special tokens in messages cannot be escaped")
    is_bpe = isinstance(tokenizer.model, tokenizers.models.BPE)
    if config.flag("clean_up_tokenization_spaces") and (
        not is_bpe or config.flag(_FORCED_CLEAN_UP)
    ):
        config.refuse(
            "clean_up_tokenization_spaces", "it cannot be applied to streamed text; set it to false"
        )
    if family in ("GPT2Tokenizer", "Qwen2Tokenizer") and tokenizer.pre_tokenizer:
        prefixed = tokenizer.pre_tokenizer.pre_tokenize_str("a")[0][0] != "a"
        if config.flag("add_prefix_space", prefixed) != prefixed:
            config.refuse("add_prefix_space", "the pre_tokenizer in tokenizer.json says otherwise")


def _special_tokens(
    folder: Path, config: JsonFields, implied: dict[str, str]
) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """The special tokens with a role such as `eos_token`, and the additional ones."""
    sources = [config]
    if "added_tokens_decoder" not in config.fields:  # that key supersedes special_tokens_map.json
        sources.append(read_settings(folder / "special_tokens_map.json", optional=True))
    named = {name: _token(config, name, content) for name, content in implied.items()}
    listed = []
    for source in sources:
        for name in source.nulls:
            named.pop(name, None)
        for key, value in source.fields.items():
            if key.endswith("_token") and isinstance(value, str | dict) and value:
                named[key] = _token(source, key, value)
            elif key in _TOKEN_LISTS and isinstance(value, dict):
                named |= {name: _token(source, key, item) for name, item in value.items()}
            elif key in _TOKEN_LISTS:
                items = value if isinstance(value, list) else [None]
                listed += [_token(source, key, item) for item in items]
    order = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token"]
    first = {name: named[name] for name in (*order, "mask_token") if name in named}
    return first | named, listed  # transformers assigns new ids in this order


def _add_tokens(
    tokenizer: tokenizers.Tokenizer,
    folder: Path,
    config: JsonFields,
    named: dict[str, AddedToken],
    listed: list[AddedToken],
) -> None:
    present, names = tokenizer.get_added_tokens_decoder(), {t.content for t in named.values()}
    declared: dict[int, AddedToken] = {}
    if "added_tokens_decoder" in config.fields:
        source = config
        for key, value in config.section("added_tokens_decoder").items():
            if not key.isdecimal() or not isinstance(value, dict):
                config.refuse("added_tokens_decoder", "it must map ids to tokens")
            declared[int(key)] = _token(config, "added_tokens_decoder", value, special=False)
    else:
        source = read_settings(folder / "added_tokens.json", optional=True)
        special = names | {token.content for token in listed}
        for content, index in source.fields.items():
            if type(index) is not int:
                source.refuse(content, "it must be an id")
            if index not in present or present[index].content != content:
                declared[index] = _token(source, content, content, special=content in special)

    changed = [t for index, t in sorted(declared.items()) if repr(t) != repr(present.get(index))]
    for token in changed:
        token.special = token.special or token.content in names
    known = {token.content for token in (*present.values(), *changed)}
    unknown = {t.content: t for t in (*named.values(), *listed) if t.content not in known}
    tokenizer.add_tokens([*changed, *unknown.values()])
    for index, token in declared.items():
        if (actual := tokenizer.token_to_id(token.content)) != index:
            raise CheckpointError(
                f"{source.origin} gives the token {token.content[:100]!r} the id {index}, "
                f"but in tokenizer.json it gets {actual}"
            )


def _token(source: JsonFields, key: str, value: Any, *, special: bool = True) -> AddedToken:
    fields = value if isinstance(value, dict) else {"content": value}
    flags = {flag: fields[flag] for flag in _TOKEN_FLAGS if fields.get(flag) is not None}
    if not isinstance(fields.get("content"), str) or set(map(type, flags.values())) - {bool}:
        source.refuse(key, "a token must be a string, or an object with its content and flags")
    flags["special"] = special or flags.get("special", False)
    return AddedToken(fields["content"], **{"normalized": not flags["special"], **flags})


def _warn_of_overruled_flags(
    tokenizer: tokenizers.Tokenizer, config: JsonFields, named: dict[str, AddedToken]
) -> None:
    """transformers 4 followed these flags, and transformers 5 follows tokenizer.json."""
    added = tokenizer.encode("").tokens
    if len({named[name].content for name in ("bos_token", "eos_token") if name in named}) < 2:
        return
    for name in ("bos_token", "eos_token"):
        actual = named[name].content in added
        if config.flag(f"add_{name}", actual) != actual:
            logging.getLogger("sgl_prebuilt").warning(
                "%s: add_%s is overruled by the post_processor in tokenizer.json, which %s it",
                *(config.origin, name, "adds" if actual else "does not add"),
            )

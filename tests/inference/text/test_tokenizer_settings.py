"""The files beside tokenizer.json give the ids and the text that they give in transformers."""

import json

import pytest
import transformers

import sgl_prebuilt as sp
from sgl_prebuilt.inference.requests.output_text import OutputText
from sgl_prebuilt.inference.requests.sampling_params import SamplingParams
from sgl_prebuilt.inference.text.tokenizer import Tokenizer
from support.checkpoints import edit_json, save_fallback_tokenizer

TEXTS = ["a <think> b<pad>a</s> a<s>b", " a<x>  <y> a", "a"]
CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"


def token(content, **flags):
    off = dict.fromkeys(("lstrip", "rstrip", "normalized", "single_word", "special"), False)
    return {"content": content, **off, **flags}


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        elif path.exists():
            edit_json(path, **content)
        else:
            path.write_text(json.dumps(content))


def assert_as_transformers(folder):
    ours, theirs = Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert ours.eos_id == theirs.eos_token_id
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        output = OutputText(ours, [], SamplingParams())
        for one in ids:
            output.push(one)
        output.finish()
        assert output.settled == theirs.decode(ids, skip_special_tokens=True)
    for tools in (None, [{"name": "add"}]):
        chat = [{"role": "user", "content": "a", "name": None}]
        expected = theirs.apply_chat_template(chat, tools=tools, tokenize=False)
        assert ours.render_chat(chat, tools=tools) == expected


@pytest.mark.parametrize(
    "files",
    [
        {CONFIG: {"added_tokens_decoder": {"258": token("<think>")}}},
        {CONFIG: {"added_tokens_decoder": {"259": token("<y>"), "258": token("<x>", rstrip=True)}}},
        {CONFIG: {"added_tokens_decoder": {"257": token("</s>", rstrip=True, special=True)}}},
        {CONFIG: {"added_tokens_decoder": {"258": token("<pad>")}, "pad_token": "<pad>"}},
        {CONFIG: {"pad_token": "<pad>", "unk_token": "<y>", "additional_special_tokens": ["<x>"]}},
        {CONFIG: {"extra_special_tokens": {"x_token": "<x>"}, "chat_template": "{{ x_token }}"}},
        {CONFIG: {"split_special_tokens": True}},
        {MAP: {"eos_token": token("<x>", lstrip=True), "additional_special_tokens": ["<y>"]}},
        {MAP: {"eos_token": "<x>"}, CONFIG: {"added_tokens_decoder": {}}},
        {ADDED: {"<y>": 259, "<pad>": 258}, MAP: {"pad_token": "<pad>"}},
        {CONFIG: {"chat_template": "{{ messages[0].name is defined }}"}},
        {"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "tools"},
        {CONFIG: {"chat_template": [{"name": n, "template": n} for n in ("tool_use", "default")]}},
    ],
)
def test_added_tokens_and_templates(folder, files):
    write(folder, files)
    assert_as_transformers(folder)


@pytest.mark.parametrize(
    "settings", [{}, {"legacy": True}, {"add_prefix_space": False}, {"eos_token": None}]
)
def test_where_a_llama_tokenizer_implies_a_space(folder, settings):
    save_fallback_tokenizer(folder)
    config = {"tokenizer_class": "LlamaTokenizerFast", "chat_template": "{{ bos_token }}"}
    (folder / CONFIG).write_text(json.dumps(config | settings))
    assert_as_transformers(folder)


@pytest.mark.parametrize("settings", [{}, {"legacy": True, "add_prefix_space": True}])
def test_mistral_follows_tokenizer_json_whatever_the_class(folder, settings):
    save_fallback_tokenizer(folder)
    config = {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>", "chat_template": "a"}
    (folder / CONFIG).write_text(json.dumps(config | settings))
    write(folder, {"config.json": {"model_type": "mistral"}})
    assert_as_transformers(folder)


def test_a_gemma_tokenizer(folder):
    names = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *"▁ab", "▁a"]
    names += [f"<0x{byte:02X}>" for byte in range(256)]
    transformers.GemmaTokenizer(
        {name: i for i, name in enumerate(names)},
        [("▁", "a")],
        add_bos_token=True,
        extra_special_tokens={"boi_token": "<x>"},
        chat_template="{{ bos_token }}{{ boi_token }}",
    ).save_pretrained(folder)
    edit_json(folder / CONFIG, drop=["bos_token", "eos_token"])
    write(folder, {"config.json": {"model_type": "gemma3_text", "rope_parameters": None}})
    assert_as_transformers(folder)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({CONFIG: {"added_tokens_decoder": {"300": token("<x>")}}}, "'<x>' the id 300, .* 258"),
        ({CONFIG: {"added_tokens_decoder": {"257": token("<x>")}}}, "'<x>' the id 257"),
        ({CONFIG: {"added_tokens_decoder": {"258": "<x>"}}}, "must map ids to tokens"),
        ({ADDED: {"<x>": 7}}, r"added_tokens\.json gives the token '<x>' the id 7"),
        ({CONFIG: {"eos_token": {"text": "</s>"}}}, "eos_token = .* a token must be"),
        ({CONFIG: {"sanitize_control_tokens": True}}, "sanitize_control_tokens"),
        ({CONFIG: {"fast_tokenizer_files": ["tokenizer.4.0.json"]}}, "fast_tokenizer_files"),
        ({CONFIG: {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}}, "add_prefix"),
        ({CONFIG: {"chat_template": 7}}, "chat_template = 7"),
    ],
)
def test_what_cannot_be_followed_is_refused(folder, files, message):
    write(folder, files)
    with pytest.raises(sp.CheckpointError, match=message):
        Tokenizer(folder)


def test_add_bos_token_is_overruled_as_in_transformers_and_named(folder, caplog):
    write(folder, {CONFIG: {"add_bos_token": False}})
    assert_as_transformers(folder)
    assert "add_bos_token is overruled" in caplog.text


def test_an_option_of_transformers_is_not_taken_for_a_variable(engine):
    with pytest.raises(ValueError, match="continue_final_message is not supported"):
        engine.apply_chat_template([{"role": "user", "content": "a"}], continue_final_message=True)

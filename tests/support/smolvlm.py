"""Random SmolVLM checkpoints, and images to show them."""

import base64
import io
import json

import tokenizers
import torch
import transformers
from PIL import Image, ImageDraw

from support.checkpoints import edit_json, save_byte_tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}answer:"
)
#: Text and vision widths, layers and heads, and a tile's size.
SIZES = {
    "tiny": ((64, 128, 2, 4, 2), (32, 64, 1, 2), 64),
    "256M": ((576, 1536, 30, 9, 3), (768, 3072, 12, 12), 512),
}
_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


@torch.no_grad()
def save_smolvlm(folder, size="tiny"):
    text, vision, tile = SIZES[size]
    file = save_byte_tokenizer(folder) / "tokenizer.json"
    tokenizer = tokenizers.Tokenizer.from_file(str(file))
    tokenizer.add_special_tokens(["<image>", "<fake_token_around_image>", "<end_of_utterance>"])
    tokenizer.save(str(file))
    edit_json(
        folder / "tokenizer_config.json",
        chat_template=TEMPLATE,
        tokenizer_class="PreTrainedTokenizerFast",
    )
    image_processor = {
        "image_processor_type": "Idefics3ImageProcessor",
        "max_image_size": {"longest_edge": tile},
        "size": {"longest_edge": 2 * tile},
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(image_processor))
    processor = {"image_seq_len": (tile // 16 // 4) ** 2, "processor_class": "Idefics3Processor"}
    (folder / "processor_config.json").write_text(json.dumps(processor))

    torch.manual_seed(0)
    config = transformers.Idefics3Config(
        text_config={
            **dict(zip((*_KEYS, "num_key_value_heads"), text, strict=True)),
            **{"model_type": "llama", "vocab_size": 272, "max_position_embeddings": 2048},
        },
        vision_config={
            **dict(zip(_KEYS, vision, strict=True)),
            "image_size": tile,
            "patch_size": 16,
        },
        image_token_id=tokenizer.token_to_id("<image>"),
        scale_factor=4,
        pad_token_id=0,
    )
    model = transformers.Idefics3ForConditionalGeneration(config)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:  # large enough for the image to decide the answer
            parameter.normal_(0, (2 if "q_proj" in name else 1) * parameter[0].numel() ** -0.5)
    model.save_pretrained(folder)
    return folder


def picture(colour, size=(96, 64)):
    """A disc on white."""
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), min(size) / 3, colour)
    return image


def encoded(image, kind="PNG"):
    file = io.BytesIO()
    image.save(file, kind)
    return base64.b64encode(file.getvalue()).decode()


def question(image, text="What is this?"):
    url = {"url": f"data:image/png;base64,{encoded(image)}"}
    parts = [{"type": "image_url", "image_url": url}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


@torch.inference_mode()
def oracle_answer(folder, images, text, count):
    """The prompt, and transformers' greedy tokens for it in fp32."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(
        folder, dtype=torch.float32
    )
    parts = [*[{"type": "image"}] * len(images), {"type": "text", "text": text}]
    template = processor.chat_template or TEMPLATE
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": parts}], template, add_generation_prompt=True
    )
    inputs = processor(text=prompt, images=images, add_special_tokens=False, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    return prompt, tokens[0, inputs["input_ids"].shape[1] :].tolist()

"""SmolVLM's image processor and vision tower, which transformers runs."""

import threading
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sgl_prebuilt._shared.extras import require_extra
from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.requests.images import open_image


class SmolVlmTower:
    #: Read only by the multi-node choice of transport; see serving/transport/choice.py.
    supports_cuda_vmm_feature_transport = True

    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device) -> None:
        require_extra("vision", "PIL", "transformers")
        import transformers

        self._device, self._lock = device, threading.Lock()
        try:
            self._processor: Any = transformers.Idefics3Processor.from_pretrained(folder)
            whole: Any = transformers.Idefics3ForConditionalGeneration.from_pretrained(
                folder, dtype=dtype
            )
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{folder}: cannot load its vision tower: {error}") from error
        del whole.model.text_model
        self._model = whole.model.to(device).eval()

    def preprocess(self, text: str, files: list[bytes]) -> tuple[list[int], dict[str, Tensor]]:
        """The prompt's ids, with a token for each feature, and the images' tiles."""
        marker = self._processor.image_token
        if text.count(marker) != len(files):
            raise ValueError(
                f"the prompt has {text.count(marker)} {marker} markers for {len(files)} images"
            )
        images, bos = [open_image(file) for file in files], self._processor.tokenizer.bos_token
        with self._lock:  # transformers' tokenizers change their settings at each call
            given = self._processor(
                text=text,
                images=[images],
                add_special_tokens=not (bos and text.startswith(bos)),
                return_tensors="pt",
            )
        tiles = {name: given[name] for name in ("pixel_values", "pixel_attention_mask")}
        return given["input_ids"][0].tolist(), tiles

    @torch.inference_mode()
    def encode(self, tiles: dict[str, Tensor]) -> Tensor:
        """The features of the tiles, `[image tokens, hidden]`."""
        given = {name: tensor.to(self._device) for name, tensor in tiles.items()}
        features = self._model.get_image_features(**given).pooler_output
        return torch.cat([part.reshape(-1, part.shape[-1]) for part in features])

"""Sana's denoising loop, before and after `patch_sana`: the same latents, sooner.

The weights are random unless --model names a diffusers checkpoint, so nothing is downloaded.
"""

import argparse
import time
from typing import Any

import diffusers
import torch

import sgl_prebuilt

GUIDANCE, CAPTION_TOKENS = 4.5, 300


def random_sana(device: str, **config: Any) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        model: Any = diffusers.SanaTransformer2DModel(**config)
    return model.to(torch.bfloat16).eval()


def random_inputs(model: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Noise for one image; and the embeddings and mask of a negative and a positive caption."""
    config, generator = model.config, torch.Generator().manual_seed(1)
    size = config.sample_size
    noise = torch.randn(1, config.in_channels, size, size, generator=generator)
    captions = torch.randn(2, CAPTION_TOKENS, config.caption_channels, generator=generator)
    mask = torch.arange(CAPTION_TOKENS) < torch.tensor([[8], [120]])
    return (
        noise.to(model.device),
        captions.to(model.device, model.dtype),
        mask.to(model.device).int(),
    )


@torch.no_grad()
def denoise(model: Any, steps: int) -> torch.Tensor:
    latents, captions, mask = random_inputs(model)
    scheduler: Any = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    scheduler.set_timesteps(steps, device=model.device)
    scheduler.set_begin_index(0)
    for timestep in scheduler.timesteps:
        both = latents.repeat(2, 1, 1, 1).to(model.dtype)
        flow = model(both, captions, timestep.expand(2), encoder_attention_mask=mask).sample
        negative, positive = flow.float().chunk(2)
        guided = negative + GUIDANCE * (positive - negative)
        latents = scheduler.step(guided, timestep, latents).prev_sample
    return latents.cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Sana pipeline's folder or hub name")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if args.model:
        kind: Any = diffusers.SanaTransformer2DModel
        model = kind.from_pretrained(args.model, subfolder="transformer").to(device, torch.bfloat16)
    else:
        model = random_sana(device)

    results = []
    for label in ("diffusers", "patched"):
        if label == "patched":
            sgl_prebuilt.patch_sana(model)
        denoise(model, 2)  # the first step checks the kernels, and the second captures the graph
        start = time.perf_counter()
        results.append(denoise(model, args.steps))
        print(f"{label}: {(time.perf_counter() - start) / args.steps * 1e3:.1f} ms a step")
    print(f"finite: {bool(results[0].isfinite().all())}, identical: {torch.equal(*results)}")


if __name__ == "__main__":
    main()

"""Text generation on the ops: checkpoints, the model, the KV cache, the scheduler and Engine."""

from importlib.util import find_spec

for _package in ("huggingface_hub", "jinja2", "numpy", "safetensors", "tokenizers"):
    if find_spec(_package) is None:
        raise ModuleNotFoundError(
            f"inference needs {_package}: pip install 'sgl-prebuilt[inference]'", name=_package
        )

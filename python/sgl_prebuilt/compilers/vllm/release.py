"""What is known of the installed vLLM."""

from sgl_prebuilt.capture.requests import version_of

KIND, ORIGIN = "vllm", "vLLM"


def packages() -> dict[str, str]:
    return {name: version_of(name) for name in ("vllm", "torch")}

"""A plugin that runs SGLang's decoder layers on the fused ops. Every SGLang process imports it."""

from sgl_prebuilt._shared.settings import setting

SWITCH = "SGLPREBUILT_SGLANG"
_VALUES = {"": False, "0": False, "off": False, "1": True, "on": True}


def is_switched_on() -> bool:
    value = setting("SGL_PREBUILT_SGLANG") or ""
    if (is_on := _VALUES.get(value.strip().lower())) is None:
        raise ValueError(f"{SWITCH} must be 1, on, 0 or off, got {value!r}")
    return is_on


def register() -> None:
    """The entry point. SGLang logs what it raises, and goes on without the plugin."""
    if is_switched_on():
        from sgl_prebuilt.integrations.sglang.hooks import install

        install()

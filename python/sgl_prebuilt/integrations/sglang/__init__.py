"""A plugin that runs SGLang's decoder layers on the fused ops. Every SGLang process imports it."""

from importlib import import_module

from sgl_prebuilt._shared.settings import setting

SWITCH = "SGLPREBUILT_SGLANG"
_ON, _OFF = ("1", "on", "true"), ("", "0", "off", "false")


def is_switched_on() -> bool:
    value = setting("SGL_PREBUILT_SGLANG") or ""
    if value.strip().lower() not in _ON + _OFF:
        raise ValueError(f"{SWITCH} must be 1, on, true, 0, off or false, got {value!r}")
    return value.strip().lower() in _ON


def register() -> None:
    """The entry point."""
    try:
        if is_switched_on():
            import_module(f"{__name__}.hooks").install()
    except ValueError as error:
        import_module(f"{__name__}.hooks").stay_out(str(error))

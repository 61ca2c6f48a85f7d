"""An autotuner's keys and configs, as a recording spells them."""

from collections.abc import Iterable
from typing import Any

from triton.runtime.jit import JITFunction

from sgl_prebuilt.pack.manifest import Choice


def chosen_configs(
    tuner: Any, kwargs: dict[str, Any], configs: list[Any], choices: Iterable[Choice]
) -> list[Any]:
    """Those of a tuner's candidates that were chosen for its present key, in the choices' order."""
    key = tuning_key(tuner, tuner.nargs | kwargs)
    candidates = {config_text(config): config for config in configs}
    texts = dict.fromkeys(choice.config for choice in choices if choice.key == key)
    return [candidates[text] for text in texts if text in candidates]


def tuning_key(tuner: Any, given: dict[str, Any]) -> str:
    """What an autotuner tells launches apart by: its key arguments, and every dtype."""
    names = [name for name in tuner.arg_names if name in given]
    keys = [f"{name}={_text(given[name])}" for name in names if name in tuner.keys]
    dtypes = [f"{name}: {given[name].dtype}" for name in names if hasattr(given[name], "dtype")]
    return ", ".join([*keys, *dtypes])


def config_text(config: Any) -> str:
    return ", ".join(f"{name}={_text(value)}" for name, value in config.all_kwargs().items())


def tuned_function(tuner: Any) -> Any:
    """The JITFunction under an autotuner, or None under the interpreter."""
    function = tuner.fn
    while not isinstance(function, JITFunction) and hasattr(function, "fn"):
        function = function.fn
    return function if isinstance(function, JITFunction) else None


def _text(value: Any) -> str:
    # A tensor's repr would synchronise, and as a key it counts by identity anyway.
    return "tensor" if hasattr(value, "data_ptr") else repr(value)

"""Which of a model's layers attend within a sliding window."""

from sgl_prebuilt.inference.checkpoint.families import Family
from sgl_prebuilt.inference.checkpoint.json_fields import JsonFields

FULL, SLIDING = "full_attention", "sliding_attention"


def read_windows(config: JsonFields, family: Family, layers: int) -> tuple[int | None, ...]:
    """For each layer, how many keys a query sees, its own included. None stands for all."""
    window, usual = None, [FULL] * layers
    switched_on = not family.window_switch or config.flag(family.window_switch)
    if family.slides and switched_on and "sliding_window" in config.fields:
        window = config.count("sliding_window")
        usual = [SLIDING if family.slides(config, i) else FULL for i in range(layers)]
    elif family.window_rope_theta:  # without a window, no layer would get its own RoPE
        config.refuse("sliding_window", f"{family.architecture} needs one")

    types = config.fields.get("layer_types", usual)
    if not isinstance(types, list) or len(types) != layers:
        config.refuse("layer_types", f"it must be a list with a type for each of {layers} layers")
    if others := [kind for kind in types if kind not in (FULL, SLIDING)]:
        config.refuse("layer_types", f"{others[0]!s:.50} is neither {FULL} nor {SLIDING}")
    if SLIDING in types and not family.slides:
        config.refuse("layer_types", f"{family.architecture} has no sliding-window layers")
    if SLIDING in types and window is None:
        lacking = "a sliding_window" if switched_on else family.window_switch
        config.refuse("layer_types", f"{SLIDING} needs {lacking}")
    if types != usual and not family.reads_layer_types:
        config.refuse("layer_types", f"all the layers of this model must be {usual[0]}")
    return tuple(window if kind == SLIDING else None for kind in types)


def unwindowed_limit(config: JsonFields, family: Family, context_length: int) -> int:
    """transformers' cache applies a window even in a family that has none. Within this many
    tokens, that makes no difference."""
    if family.slides or "layer_types" in config.fields:
        return context_length
    keys = [key for key in ("sliding_window", "attention_chunk_size") if config.fields.get(key)]
    return min([context_length, *map(config.count, keys)])

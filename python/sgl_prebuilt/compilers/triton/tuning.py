"""An autotuner's keys and configs as a recording spells them."""

import math
import numbers
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from sgl_prebuilt.compilers.triton.ranking import safest_first
from sgl_prebuilt.compilers.triton.sources import Inexpressible, Sources
from sgl_prebuilt.pack.manifest import TunedChoice, digest

AUTOTUNER = "triton.runtime.autotuner"
_NUMBER = re.compile(r"(?<=[=( ])-?\d+(?![\w.])")

#: After a choice's key: the sizes at which it was timed, or near which another's was taken over.
_SIZES = re.compile(
    r"(?P<key>.*?)(; (timed at|near) sizes (?P<sizes>[\d ]+), ones (?P<ones>\d+))?", re.DOTALL
)
#: The power of 4 that each tensor's number of elements is below, and how many integers are 1.
Sizes = tuple[tuple[int, ...], int]
#: A 1 lets Triton drop loops and masks, so that other configs win, as they do at far other sizes.
_STEPS_FOR_ONES = 2


def sizes_of(values: Sequence[Any]) -> Sizes:
    """In one plain loop, because it runs at every launch."""
    powers, ones = [], 0
    for value in values:
        if type(value) is int:
            ones += value == 1
        elif numel := getattr(value, "numel", None):
            powers.append((numel().bit_length() + 1) // 2)
    return tuple(powers), ones


class Tuning:
    """An autotuner that has met a new key or new sizes, with the configs that its pruning left."""

    def __init__(
        self, tuner: Any, function: Any, given: dict[str, Any], configs: list[Any]
    ) -> None:
        self.tuner, self.function, self.given, self.configs = tuner, function, given, configs
        self.key = tuning_key(tuner, given)
        self._sizes, self._ones = sizes_of([given.get(name) for name in tuner.arg_names])
        self.texts = _by_text(configs, _identity)
        # Release 0.2 spelt values as they print, and 0.3 spelt out those that now have digests.
        printed = {_printed_config(config): config for config in configs}
        self._candidates = printed | _by_text(configs, _spelt_out) | self.texts

    def recorded(self, choices: Iterable[TunedChoice]) -> list[Any]:
        """The configs that were chosen for this key, from the best one for these sizes on."""
        same = self._with_this_key(choices)
        return self._configs([*filter(self._is_for_these_sizes, same), *self._ranked(same)])

    def at_these_sizes(self, choices: Iterable[TunedChoice]) -> list[Any]:
        """The configs that this launch may have had when it was recorded."""
        return self._configs(filter(self._is_for_these_sizes, self._with_this_key(choices)))

    def reusable(self, choices: Iterable[TunedChoice]) -> tuple[str, Any]:
        """The key to record it under, and a config if it need not be timed."""
        timed_at, near = (self._key_with_sizes(how) for how in ("timed at", "near"))
        for choice in self._with_this_key(choices):
            if choice.key in (timed_at, near):
                return choice.key, self._candidates[choice.config]
            if "; timed at" in choice.key and max(self._steps(choice), default=0) <= 1:
                return near, self._candidates[choice.config]
        return timed_at, None

    def nearest(self, choices: Iterable[TunedChoice]) -> list[Any]:
        """The configs that were chosen for keys like this one, from the nearest key on."""
        form, sizes = _split_numbers(self.key)
        found: dict[float, list[TunedChoice]] = {}
        for choice in choices:
            other_form, others = _split_numbers(_plain(choice.key))
            if other_form == form and choice.config in self._candidates:
                distance = sum(abs(a - b) for a, b in zip(sizes, others, strict=True))
                found.setdefault(distance, []).append(choice)
        return self._configs(c for distance in sorted(found) for c in self._ranked(found[distance]))

    def _ranked(self, choices: list[TunedChoice]) -> list[TunedChoice]:
        by_size = sorted(choices, key=lambda choice: sum(self._steps(choice)))
        return safest_first(by_size, lambda choice: max(self._steps(choice), default=0))

    def _is_for_these_sizes(self, choice: TunedChoice) -> bool:
        """One that names no sizes is for all."""
        return sum(self._steps(choice)) in (0, math.inf)

    def _configs(self, choices: Iterable[TunedChoice]) -> list[Any]:
        return [self._candidates[text] for text in dict.fromkeys(c.config for c in choices)]

    def _with_this_key(self, choices: Iterable[TunedChoice]) -> list[TunedChoice]:
        older = _printed, partial(_key_value, _spelt_out)
        keys = self.key, *(_key_text(self.tuner, self.given, spell) for spell in older)
        same = (c for c in choices if _plain(c.key) in keys and c.config in self._candidates)
        return sorted(same, key=lambda choice: sum(self._steps(choice)))

    def _key_with_sizes(self, how: str) -> str:
        sizes = " ".join(str(4**power) for power in self._sizes)
        return f"{self.key}; {how} sizes {sizes}, ones {self._ones}" if sizes else self.key

    def _steps(self, choice: TunedChoice) -> list[float]:
        """For each tensor, by how many factors of 4 it differs from the choice's."""
        found = _SIZES.fullmatch(choice.key)
        if not found or not found["sizes"]:
            return [math.inf] * bool(self._sizes)
        others = [int(size).bit_length() // 2 for size in found["sizes"].split()]
        if len(others) != len(self._sizes):
            return [math.inf]
        steps = [abs(own - other) for own, other in zip(self._sizes, others, strict=True)]
        return [*steps, _STEPS_FOR_ONES * (int(found["ones"]) != self._ones)]


def _plain(key: str) -> str:
    found = _SIZES.fullmatch(key)
    return found["key"] if found else key


def _by_text(configs: list[Any], spell: Callable[[Any], str]) -> dict[str, Any]:
    """Configs that differ only in their pre_hook are numbered."""
    texts: dict[str, Any] = {}
    seen: Counter[str] = Counter()
    for config in configs:
        text = ", ".join(f"{name}={spell(v)}" for name, v in sorted(config.all_kwargs().items()))
        seen[text] += 1
        texts[text if seen[text] == 1 else f"{text} #{seen[text]}"] = config
    return texts


def _split_numbers(key: str) -> tuple[str, list[float]]:
    """A key without its integers, and those on a scale where each doubling counts the same."""
    return _NUMBER.sub("", key), [math.asinh(int(number)) for number in _NUMBER.findall(key)]


def tuning_key(tuner: Any, given: dict[str, Any]) -> str:
    """What an autotuner tells launches apart by: its key arguments, and every dtype."""
    return _key_text(tuner, given, partial(_key_value, _identity))


def _key_text(tuner: Any, given: dict[str, Any], spell: Callable[[Any], str]) -> str:
    names = [name for name in tuner.arg_names if name in given]
    keys = [f"{name}={spell(given[name])}" for name in names if name in tuner.keys]
    dtypes = [f"{name}: {given[name].dtype}" for name in names if hasattr(given[name], "dtype")]
    return ", ".join([*keys, *dtypes])


def _key_value(spell: Callable[[Any], str], value: Any) -> str:
    """Keys are compared as a dict compares them, to which 1, 1.0 and True are the same."""
    if isinstance(value, numbers.Real):
        return repr(int(value) if float(value).is_integer() else float(value))  # type: ignore[call-overload]
    return spell(value)


def _identity(value: Any) -> str:
    """Tells functions apart by their source, and is the same in every process.

    A path, or an object whose repr could say anything, is only compared, so a digest will do.
    """
    with suppress(Inexpressible):
        if "/" not in (text := Sources().expression(value, set())):
            return text
    text = _spelt_out(value)
    return text if text == "tensor" else f"{type(value).__name__}#{digest(text.encode())[:16]}"


def _spelt_out(value: Any) -> str:
    with suppress(Inexpressible):
        return Sources().expression(value, set())
    return _printed(value)


def _printed(value: Any) -> str:
    # A tensor's repr would synchronise, and as a key it counts by identity anyway.
    return "tensor" if hasattr(value, "data_ptr") else repr(value)


def _printed_config(config: Any) -> str:
    return ", ".join(f"{name}={_printed(value)}" for name, value in config.all_kwargs().items())

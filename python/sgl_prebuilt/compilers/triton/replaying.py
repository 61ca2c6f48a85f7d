"""Gives an autotuner its configs with no timing, and one for each range of sizes under a key.

Triton times a key once, at the first size that it meets. That winner can be several times slower at
another size.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from triton.runtime.jit import JITFunction

from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.compilers.triton.tuning import AUTOTUNER, Sizes, Tuning, sizes_of

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Chooser(NamedTuple):
    #: The winner for a new key. For None, the autotuner really times its configs.
    first: Callable[[Tuning], Any]
    #: Whether other sizes under that key may get other configs.
    goes_by_size: Callable[[Tuning], bool]
    #: The config for such sizes, or None for the first one.
    again: Callable[[Tuning, Call], Any]


class _Cache(dict[Any, Any]):
    """Takes the place of an autotuner's table of winners, which it reads at each launch."""

    def __init__(self, winners: dict[Any, Any]) -> None:
        super().__init__(winners)
        #: By key: the autotuner's own winner, and the configs for the sizes that have been met.
        self.sized: dict[Any, tuple[Any, dict[Sizes, Any]]] = {}
        #: During a launch: its arguments, and what chooses for them.
        self.launch: tuple[Call, Callable[[], Any]] | None = None
        #: Whether the next key that is read has just been tuned.
        self.is_new = False

    def __getitem__(self, key: Any) -> Any:
        winner = dict.__getitem__(self, key)
        if not self.launch:
            return winner
        (args, kwargs), choose = self.launch
        sizes = sizes_of((*args, *kwargs.values()))
        if self.is_new:
            self.is_new, self.sized[key] = False, (winner, {sizes: winner})
        known, configs = self.sized.get(key, (None, {}))
        if known is not winner:  # the program has put it there
            return winner
        if (config := configs.get(sizes)) is None:
            config = configs[sizes] = choose() or winner
        return config


def replaying(chooser: Chooser) -> list[Patch]:
    """Only the timings are replaced.

    All else that a tuning does, such as resetting arguments to zero and calling hooks, is left to
    Triton, whose releases differ in it.
    """

    def running(original: Callable[..., Any]) -> Callable[..., Any]:
        def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            if type(tuner.cache) is _Cache:
                tuner.cache.launch = (args, kwargs), lambda: again(tuner, (args, kwargs))
            try:
                return original(tuner, *args, **kwargs)
            finally:
                if type(tuner.cache) is _Cache:  # or it would keep the tensors alive
                    tuner.cache.launch, tuner.cache.is_new = None, False

        vars(run)["__wrapped__"] = original
        return run

    def again(tuner: Any, call: Call) -> Any:
        tuner._sgl_prebuilt_winner = None
        tuner.cache.launch = None  # which tells `prune` that this is no new key
        configs = list(tuner.prune_configs(call[1]))
        return chooser.again(
            Tuning(tuner, _tuned_function(tuner), tuner.nargs | call[1], configs), call
        )

    def prune(original: Callable[..., Any], tuner: Any, kwargs: dict[str, Any]) -> Any:
        if type(tuner.cache) is _Cache and not tuner.cache.launch:
            return original(tuner, kwargs)
        configs, function = original(tuner, kwargs), _tuned_function(tuner)
        tuner._sgl_prebuilt_winner = None
        if function and "warmup" in kwargs:  # Autotuner.warmup also prunes, but times nothing
            tuning = Tuning(tuner, function, tuner.nargs | kwargs, list(configs))
            tuner._sgl_prebuilt_winner = chooser.first(tuning)
            if type(tuner.cache) in (dict, _Cache) and chooser.goes_by_size(tuning):
                cache = tuner.cache = (
                    _Cache(tuner.cache) if type(tuner.cache) is dict else tuner.cache
                )
                cache.is_new, cache.launch = (
                    True,
                    ((tuple(tuner.nargs.values()), kwargs), type(None)),
                )
        return configs

    def bench(original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (winner := getattr(tuner, "_sgl_prebuilt_winner", None)) is None:
            return original(tuner, *args, **kwargs)
        return [0.0 if kwargs["config"] is winner else math.inf] * 3

    def through_disk(original: Callable[..., Any], tuner: Any, *args: Any) -> Any:
        if getattr(tuner, "_sgl_prebuilt_winner", None) is None:
            return original(tuner, *args)
        args[-1]()  # the benchmark, whose made-up timings must not reach Triton's cache
        return False

    steps = {"prune_configs": prune, "_bench": bench, "check_disk_cache": through_disk}
    patches = [Patch(AUTOTUNER, f"Autotuner.{name}", around(step)) for name, step in steps.items()]
    return [*patches, Patch(AUTOTUNER, "Autotuner.run", running)]


def _tuned_function(tuner: Any) -> Any:
    """The JITFunction under an autotuner, or None under the interpreter."""
    function = tuner.fn
    while not isinstance(function, JITFunction) and hasattr(function, "fn"):
        function = function.fn
    return function if isinstance(function, JITFunction) else None

"""Notes each specialisation that this process launches through Triton, and each tuning's result."""

import os
import threading
import warnings
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import triton
from triton.runtime import Autotuner, JITFunction

from sgl_prebuilt.pack.manifest import Choice
from sgl_prebuilt.recording import lockfile
from sgl_prebuilt.recording.patching import check_triton, wrap
from sgl_prebuilt.recording.specialiser import Specialiser
from sgl_prebuilt.recording.tuning import chosen_configs, config_text, tuned_function, tuning_key


class _ThreadState(threading.local):
    #: While an autotuner tries configs, most of which the program will never launch.
    timing = False
    last_variant = ""


class _Recorder:
    def __init__(self, journals: Path, earlier: str | None) -> None:
        self._journals, self._earlier_file = journals, earlier
        self._thread = _ThreadState()
        self._variants: dict[tuple[object, ...], str] = {}

    def run(self, original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiled = original(function, *args, **kwargs)
        if compiled is not None and not self._thread.timing:
            # To Triton's cache 1, 1.0 and True are one constant; playback tells them apart.
            seen = (compiled, *map(type, args), *map(type, kwargs.values()))
            if seen not in self._variants:
                given = dict(zip(function.arg_names, args, strict=False)) | kwargs
                del given["grid"], given["warmup"]
                self._variants[seen] = self._note(function, given)
            self._thread.last_variant = self._variants[seen]
        return compiled

    def bench(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        was_timing, self._thread.timing = self._thread.timing, True
        try:
            return original(*args, **kwargs)
        finally:
            self._thread.timing = was_timing

    def tune(self, original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        known = len(tuner.cache)
        result = original(tuner, *args, **kwargs)
        if len(tuner.cache) > known and (function := tuned_function(tuner)):
            key = tuning_key(tuner, dict(zip(tuner.arg_names, args, strict=False)) | kwargs)
            choice = Choice(key, config_text(tuner.best_config), _gpu(), self._thread.last_variant)
            self._note(function, choice)
        return result

    def prune(self, original: Callable[..., Any], tuner: Any, kwargs: dict[str, Any]) -> Any:
        """Keeps an earlier run's choice, since only that one is recorded for its launches."""
        configs, function = original(tuner, kwargs), tuned_function(tuner)
        kernel = function and self._earlier and self._earlier.get(Specialiser(function).source)
        if not kernel or "grid" not in kwargs:
            return configs
        choices = [choice for choice in kernel.choices if choice.gpu == _gpu()]
        return chosen_configs(tuner, kwargs, configs, choices)[:1] or configs

    @cached_property
    def _earlier(self) -> dict[str, lockfile.Kernel]:
        return lockfile.read(Path(self._earlier_file)).kernels if self._earlier_file else {}

    def _note(self, function: Any, seen: dict[str, Any] | Choice) -> str:
        """Writes at once, since workers are often killed. Returns the variant's name."""
        try:
            specialiser = Specialiser(function)
            kernel = lockfile.Kernel(specialiser.name, str(function.module), [_gpu()])
            files = dict(specialiser.files)
            if isinstance(seen, Choice):
                kernel.choices.append(seen)
            else:
                launch, constants_files = specialiser.specialise(seen)
                kernel.variants[launch.name] = launch
                files.update(constants_files)
            recording = lockfile.Recording(triton.__version__, {specialiser.source: kernel}, files)
            journal = self._journals / f"{os.getpid()}-{threading.get_native_id()}"
            with journal.open("a") as lines:
                lines.write(lockfile.serialise(recording) + "\n")
            return next(iter(kernel.variants), "")
        except Exception as error:  # the program is not to fail for being watched
            warnings.warn(f"sgl-prebuilt could not record {function}: {error!r}", stacklevel=1)
            return ""


def start(journals: Path, earlier: str | None) -> None:
    check_triton()
    recorder = _Recorder(journals, earlier)
    wrap(JITFunction, "run", recorder.run)
    wrap(Autotuner, "run", recorder.tune)
    wrap(Autotuner, "prune_configs", recorder.prune)
    wrap(Autotuner, "_bench", recorder.bench)


def _gpu() -> int:
    return int(triton.runtime.driver.active.get_current_target().arch)

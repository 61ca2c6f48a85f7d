"""How an adapter declares what it replaces in a library, and how that is checked and applied."""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from importlib import import_module
from types import CodeType
from typing import Any

from sgl_prebuilt._shared.import_hook import after_import
from sgl_prebuilt.errors import UnsupportedError

#: Makes a replacement from the original.
Maker = Callable[[Any], Any]
_MAX_WRAPPERS = 8


@dataclass(frozen=True, eq=False)
class Patch:
    module: str
    #: Dotted, for a class's member.
    name: str
    #: None for a name that the adapter only relies on.
    make: Maker | None = None
    #: The names of those of its parameters that the replacement reads.
    parameters: Sequence[str] = ()
    #: Only some releases have it, and the others need no such patch.
    optional: bool = False
    #: It is applied once this is true, which a later `use_recorded_kernels` may make it.
    when: Callable[[], bool] = lambda: True

    def lack(self) -> str:
        """What the installed library would need to have for it, if anything."""
        try:
            found = getattr(*self._place())
        except (ImportError, AttributeError):
            return "" if self.optional else f"{self.module}.{self.name}"
        present = inspect.signature(found).parameters if self.parameters else {}
        missing = [name for name in self.parameters if name not in present]
        return f"the parameter {missing[0]} of {self.module}.{self.name}" if missing else ""

    def apply(self) -> None:
        try:
            owner, name = self._place()
            stored = inspect.getattr_static(owner, name)
        except (ImportError, AttributeError):
            return
        if self.make:
            # A class method takes its class as the first argument, which may be a subclass.
            is_class_method = isinstance(stored, classmethod)
            new = self.make(stored.__func__ if is_class_method else getattr(owner, name))
            hide_from_dynamo(new.__code__)
            new.__module__, new.__qualname__ = self.module, self.name  # so that it can be pickled
            is_unbound = is_class_method or isinstance(stored, staticmethod)
            setattr(owner, name, type(stored)(new) if is_unbound else new)

    def _place(self) -> tuple[Any, str]:
        *owners, name = self.name.split(".")
        return reduce(getattr, owners, import_module(self.module)), name


def around(wrapper: Callable[..., Any]) -> Maker:
    """The replacement calls `wrapper(original, ...)`."""

    def make(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        vars(call)["__wrapped__"] = original  # for inspect.signature
        return call

    return make


def switched_off(original: Callable[..., Any]) -> Callable[..., None]:
    return lambda *args, **kwargs: None


def unwrapping(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Lets a miss reach the program as UnsupportedError, which a compiler has put in its own."""
    try:
        return original(*args, **kwargs)
    except Exception as error:
        cause: BaseException | None = error
        for _ in range(_MAX_WRAPPERS):
            if isinstance(cause, UnsupportedError):
                raise cause from None
            if cause is None or not type(cause).__module__.startswith(("torch.", "cutlass.")):
                break
            cause = getattr(cause, "inner_exception", None) or cause.__context__
        raise


@cache
def hide_from_dynamo(code: CodeType) -> None:
    """Keeps torch.compile from compiling this function, and those that it calls.

    After a graph break, Dynamo takes any Python that runs for part of the model. Ours differs
    between recording and serving, and so would the graphs.
    """
    after_import("torch._dynamo", partial(_skip, code))


def _skip(code: CodeType) -> None:
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))

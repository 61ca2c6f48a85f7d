"""`kernel[grid](args)`: binds the arguments, remembers the variant that suits them, launches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from sgl_prebuilt._launcher import classify, launch
from sgl_prebuilt.pack.manifest import Entry
from sgl_prebuilt.runtime.device import Device
from sgl_prebuilt.runtime.nested import Gatherer, locate, unwrap

Grid = Sequence[int] | Callable[[dict[str, Any]], Sequence[int]]

_MAX_SELECTIONS = 4096  # for each form of call; a full cache starts afresh
_UNKNOWN: Any = object()


class Selection(NamedTuple):
    handle: object
    #: Where each of the variant's parameters is among the values of a call.
    positions: tuple[int, ...]
    #: For the parameters that lie inside tuples and descriptors.
    gatherers: tuple[Gatherer, ...]
    entry: Entry
    #: What the launch returns.
    result: Any = None


class _Form(NamedTuple):
    """One way to call a kernel: so many arguments by position, and these by name."""

    names: tuple[str, ...]
    constant: tuple[bool, ...]
    defaults: tuple[Any, ...]
    selections: dict[Hashable, Selection | None]


class GridLauncher(ABC):
    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        defaults: Mapping[str, Any],
        constants: Collection[str],
    ) -> None:
        """`constants` are the arguments whose very value may decide the variant, as any other
        keyword's may."""
        self._name, self._arguments, self._defaults = name, arguments, defaults
        self._variable = set(arguments).difference(constants)
        self._forms: dict[tuple[object, ...], _Form] = {}

    @abstractmethod
    def select(self, given: dict[str, Any]) -> Selection | None:
        """The variant for these arguments. Must give one answer for all that `classify` equates."""

    def launch(self, grid: Grid, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Selection | None:
        form = self._forms.get((len(args), *kwargs)) or self._learn_form(len(args), tuple(kwargs))
        names, constant, defaults, selections = form
        values = (*args, *kwargs.values(), *defaults)
        key = classify(values, constant, unwrap)
        try:
            selection = selections[key]
        except (KeyError, TypeError):
            selection = _UNKNOWN
        if selection is _UNKNOWN:  # out here, so that its errors are not chained to the KeyError
            selection = self.select(dict(zip(names, values, strict=True)))
            _remember(selections, key, selection)
        if selection is not None:
            if callable(grid):
                grid = grid({**selection.entry.constants, **dict(zip(names, values))})  # noqa: B905
            for gather in selection.gatherers:
                values += gather(values)
            launch(selection.handle, grid, values, selection.positions)
        return selection

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        form = self._learn_form(len(args), tuple(kwargs))
        return dict(zip(form.names, (*args, *kwargs.values(), *form.defaults), strict=True))

    def _learn_form(self, positional: int, keywords: tuple[str, ...]) -> _Form:
        if positional > len(self._arguments):
            takes = ", ".join(self._arguments)
            raise TypeError(f"{self._name} takes ({takes}), but got {positional} arguments")
        given = (*self._arguments[:positional], *keywords)
        if repeated := set(given[:positional]).intersection(keywords):
            raise TypeError(f"{self._name} got {min(repeated)} both by position and by name")
        defaults = {name: value for name, value in self._defaults.items() if name not in given}
        names = (*given, *defaults)
        constant = tuple(name not in self._variable for name in names)
        form = _Form(names, constant, tuple(defaults.values()), {})
        return self._forms.setdefault((positional, *keywords), form)


def load(device: Device, kernel: str, variant: str, given: Mapping[str, Any]) -> Selection:
    entry = device.unit(kernel).variants[variant]
    return Selection(device.variant(kernel, variant).handle, *locate(entry, list(given)), entry)


def _remember(
    selections: dict[Hashable, Selection | None], key: Hashable, selection: Selection | None
) -> None:
    if key is None:
        return
    if len(selections) >= _MAX_SELECTIONS:
        selections.clear()
    with suppress(TypeError):  # an unhashable constant
        selections[key] = selection

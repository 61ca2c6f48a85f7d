"""Arguments that hold others: tuples, whose items are named like "a.0", and tensor descriptors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from sgl_prebuilt.pack.manifest import Entry
from sgl_prebuilt.runtime.tensor_map import TensorMapFields

#: Gives the values of some parameters, from the values of a call.
Gatherer = Callable[[tuple[Any, ...]], tuple[Any, ...]]

_TF32 = 11  # CU_TENSOR_MAP_DATA_TYPE_TFLOAT32


def is_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and not isinstance(value, TensorMapFields)


def is_descriptor(value: Any) -> bool:
    """Triton's TensorDescriptor or Gluon's, which need not be importable, or a `tensor_map`."""
    return hasattr(value, "block_shape") and hasattr(value, "base")


def items(given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each argument, and after a tuple each of its items."""
    for name, value in given.items():
        yield name, value
        if is_tuple(value):
            yield from items({f"{name}.{index}": item for index, item in enumerate(value)})


def tensors_in(given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in items(given):
        value = value.base if is_descriptor(value) else value
        if hasattr(value, "is_cuda"):
            yield name, value


def unwrap(value: Any) -> tuple[Any, object] | None:
    """For `classify`: the tensor in an object, and all else in it that may decide the variant."""
    if is_descriptor(value):
        return value.base, (*value.block_shape, getattr(value, "layout", None))
    kind = type(value)
    if not kind.__module__.startswith("triton."):
        return None
    if hasattr(value, "data_ptr"):  # triton.reinterpret's result, or a MockTensor
        return (value.base, value.dtype) if hasattr(kind, "clone") else None
    return None, (type(getattr(value, "value", None)), value)  # a constexpr, dtype or function


def locate(entry: Entry, names: Sequence[str]) -> tuple[tuple[int, ...], tuple[Gatherer, ...]]:
    """Where each parameter is among a call's values, once the gatherers' values are appended."""
    places = {name: position for position, name in enumerate(names)}
    gatherers: list[Gatherer] = []
    positions, end = [], len(names)
    for param in entry.visible_params:
        if param.name in places and param.name not in entry.descriptors:
            positions.append(places[param.name])
            continue
        positions.append(end)
        end += 1
        if ":" not in param.name:  # "a:shape0" is gathered along with the descriptor "a"
            root, *indices = param.name.split(".")
            expand = _expansion(entry, param.name)
            gatherers.append(_gatherer(places[root], list(map(int, indices)), expand))
    return tuple(positions), tuple(gatherers)


def _gatherer(position: int, indices: list[int], expand: Callable[[Any], Any]) -> Gatherer:
    def gather(values: tuple[Any, ...]) -> Any:
        value = values[position]
        for index in indices:
            value = value[index]
        return expand(value)

    return gather


def _expansion(entry: Entry, name: str) -> Callable[[Any], tuple[Any, ...]]:
    """The parameters that Triton makes of an argument, in its order."""
    if name not in entry.descriptors:
        return lambda value: (value,)
    if "map" not in entry.descriptors[name]:  # a GPU without TMA gets a pointer
        flags = sum(p.name.startswith(f"{name}:flag") for p in entry.params)

        def as_pointer(value: Any) -> tuple[Any, ...]:
            sizes = *value.shape, *value.strides
            settings = value.padding == "nan", getattr(value, "round_f32_to_tf32", False)
            return value.base, *sizes, *settings[:flags], *sizes

        return as_pointer

    data_type, size, box, swizzle = entry.descriptors[name]["map"]
    box = tuple(box)

    def as_map(value: Any) -> tuple[Any, ...]:
        shape, strides = tuple(value.shape), tuple(value.strides)
        kind = _TF32 if getattr(value, "round_f32_to_tf32", False) else data_type
        fields = value.base, kind, size, shape, strides, box, swizzle, value.padding == "nan"
        return fields, *shape, *strides  # a plain tuple with the fields of TensorMapFields

    return as_map

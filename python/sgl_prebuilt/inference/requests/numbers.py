"""Whether a user's value is a number."""

import numbers


def is_number(value: object, type_: type) -> bool:
    if type(value) in (int, type_):  # the common case; checking against an ABC is slow
        return True
    family = numbers.Integral if type_ is int else numbers.Real
    return isinstance(value, family) and not isinstance(value, bool)

"""Replaces values wherever an operator refers to them."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from mpkc.ir.expression import Expr
from mpkc.ir.values import Activation, Constant

T = TypeVar("T")


def map_values(part: T, convert: Callable[[Activation | Constant], Activation | Constant]) -> T:
    """Converts each activation and constant in an operator, or in a part of one such as its formula."""
    return _mapped(part, convert)  # type: ignore[no-any-return]


def _mapped(part: Any, convert: Callable[[Activation | Constant], Activation | Constant]) -> Any:
    if isinstance(part, Activation | Constant):
        return convert(part)
    if type(part) is tuple:
        return tuple(_mapped(item, convert) for item in part)
    # An expression refers to its operator's sources by number.
    if is_dataclass(part) and not isinstance(part, Expr | type):
        return replace(part, **{field.name: _mapped(getattr(part, field.name), convert) for field in fields(part)})
    return part

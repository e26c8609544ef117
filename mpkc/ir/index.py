"""Index arithmetic that simplifies as it goes, so that a chain of reshapes and transposes costs little or nothing.

An index is a sum of atoms with factors, and an offset. An atom is a variable, a quotient or a remainder by a constant,
an index that is clamped to a size, or a value that is checked against one at run time.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from mpkc.ir.expression import Expr, call, literal, make

Terms = Iterable[tuple[Expr, int]]


def bounds_of(index: Expr) -> tuple[int, int]:
    assert index.bounds is not None
    return index.bounds


def split(index: Expr) -> tuple[list[tuple[Expr, int]], int]:
    """Gives the atoms of a sum with their factors, and its constant offset."""
    return (
        (list(zip(index.args, index.detail[0], strict=True)), index.detail[1])
        if index.op == "index"
        else ([(index, 1)], 0)
    )


def total(terms: Terms, offset: int = 0) -> Expr:
    factors: Counter[Expr] = Counter()
    for index, factor in terms:
        atoms, term_offset = split(index)
        offset += term_offset * factor
        for atom, inner in atoms:
            factors[atom] += inner * factor if bounds_of(atom) != (0, 0) else 0
    for atom, factor in factors.items():
        if atom.op == "remainder" and factor:
            whole, size = atom.args[0], atom.detail
            if factors[upper := quotient(whole, size)] == factor * size:
                others = [(other, times) for other, times in factors.items() if other not in (atom, upper)]
                return total([*others, (whole, factor)], offset)
    kept = sorted(((atom, factor) for atom, factor in factors.items() if factor), key=lambda term: -term[1])
    if len(kept) == 1 and (kept[0][1], offset) == (1, 0):
        return kept[0][0]
    ends = [sorted(end * factor for end in bounds_of(atom)) for atom, factor in kept]
    bounds = offset + sum(low for low, _ in ends), offset + sum(high for _, high in ends)
    return make("index", (atom for atom, _ in kept), (tuple(factor for _, factor in kept), offset), "int", bounds)


def constant(value: int) -> Expr:
    return total((), value)


ZERO = constant(0)


def variable(name: str, extent: int) -> Expr:
    return ZERO if extent == 1 else loop_variable(name, extent)


def loop_variable(name: str, extent: int) -> Expr:
    return make("variable", (), (name, extent), "int", (0, max(extent - 1, 0)))


def _divided(index: Expr, size: int) -> tuple[Expr, Expr]:
    """Gives (q, r) with index = q * size + r, where r >= 0 has only the atoms that size doesn't divide."""
    atoms, offset = split(index)
    rest = [(atom, factor) for atom, factor in atoms if factor % size]
    carried = (bounds_of(total(rest))[0] + offset) // size
    whole = total(((atom, factor // size) for atom, factor in atoms if not factor % size), carried)
    return whole, total(rest, offset - carried * size)


def _common_factor(index: Expr, size: int) -> tuple[int, Expr, Expr] | None:
    """Gives (g, q, r) with index = q * g + r and r below g, for a g that divides size."""
    for step in sorted({math.gcd(factor, size) for _, factor in split(index)[0]} - {1, size}, reverse=True):
        upper, lower = _divided(index, step)
        if bounds_of(lower)[1] < step:
            return step, upper, lower
    return None


def quotient(index: Expr, size: int) -> Expr:
    whole, rest = _divided(index, size)
    if bounds_of(rest)[1] < size:
        return whole
    if common := _common_factor(rest, size):
        part = quotient(common[1], size // common[0])
    elif rest.op == "quotient":
        part = quotient(rest.args[0], rest.detail * size)
    elif rest.op == "remainder" and rest.detail % size == 0:
        part = remainder(quotient(rest.args[0], size), rest.detail // size)
    else:
        part = make("quotient", [rest], size, "int", (0, bounds_of(rest)[1] // size))
    return part if whole is ZERO else total([(whole, 1), (part, 1)])


def remainder(index: Expr, size: int) -> Expr:
    rest = _divided(index, size)[1]
    if bounds_of(rest)[1] < size:
        return rest
    if common := _common_factor(rest, size):
        step, upper, lower = common
        return total([(remainder(upper, size // step), step), (lower, 1)])
    if rest.op == "remainder" and rest.detail % size == 0:
        return remainder(rest.args[0], size)
    return make("remainder", [rest], size, "int", (0, size - 1))


def clamped(index: Expr, size: int) -> Expr:
    low, high = bounds_of(index)
    if low >= 0 and high < size:
        return index
    return ZERO if size == 1 else make("clamp", [index], size, "int", (0, size - 1))


def within(value: Expr, size: int) -> Expr:
    """Gives a place that needs no check: where it is outside the axis, nothing uses the result."""
    value = constant(value.detail) if value.op == "literal" else value
    return clamped(value, size) if value.bounds else make("clamp", [value], size, "int", (0, size - 1))


def checked(value: Expr, size: int) -> Expr:
    """Gives a place along an axis. A negative one counts from the end, and one outside is a run-time error."""
    value = constant(value.detail) if value.op == "literal" else value
    if value.bounds and -size <= value.bounds[0] and value.bounds[1] < size:
        return remainder(value, size)
    return make("checked", [value], size, "int", (0, size - 1))


def unless_refused(place: Expr, target: Expr) -> Expr:
    """Gives where to store, or -1 if the check of a place fails, so that the caller's tensor loses nothing."""
    if place.op != "checked":
        return target
    value, size = place.args[0], place.detail
    fits = call("and", call("less", value, literal(size, "int")), call("less_equal", literal(-size, "int"), value))
    return make("where", [fits, target, constant(-1)], "place", "int", (-1, bounds_of(target)[1]))


def below(index: Expr, limit: int) -> Expr:
    low, high = bounds_of(index)
    return literal(high < limit, "bool") if high < limit or low >= limit else call("less", index, constant(limit))


def flat(at: Sequence[Expr], shape: Sequence[int]) -> Expr:
    return total((position, math.prod(shape[axis + 1 :])) for axis, position in enumerate(at))


def unflat(index: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    return tuple(remainder(quotient(index, math.prod(shape[axis + 1 :])), size) for axis, size in enumerate(shape))


def reshaped(at: Sequence[Expr], shape: Sequence[int], other: Sequence[int]) -> tuple[Expr, ...]:
    return unflat(flat(at, shape), other)


def is_run(index: Expr, lane: Expr) -> bool:
    """Tells whether the index starts at a multiple of the variable's extent, and rises with it by one."""
    start = total([(index, 1), (lane, -1)])
    return lane not in start.free and remainder(start, lane.extent) is ZERO

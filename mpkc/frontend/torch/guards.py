"""Reads the ranges, guards and size assertions of a program from torch.export.

torch.export takes one side of each branch on a size, and records the condition as Python source or as a SymPy
expression. Such text comes from the model's file, so it is only parsed, and all but arithmetic on sizes is refused.
"""

import ast
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

from mpkc.errors import UnsupportedError
from mpkc.ir.conditions import OPERATIONS, Operation, Size, Term, sizes_in, value_of

# torch.export gives every free size a minimum of 2 unless the model says more, and yet takes sizes of 0 and 1.
ASSUMED_MINIMUM = 2

_OPERATORS: dict[type[ast.AST], str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_OPERATORS |= {ast.FloorDiv: "floor_div", ast.Mod: "mod", ast.And: "and", ast.Or: "or"}
_OPERATORS |= {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
# This lists functions by their names in Python and in SymPy.
_FUNCTIONS = {
    "add": ["Add"],
    "mul": ["Mul"],
    "div": ["Rational", "IntTrueDiv", "FloatTrueDiv"],
    "floor_div": ["FloorDiv", "CleanDiv"],
    "mod": ["Mod", "PythonMod"],
    "pow": ["Pow", "PowByNatural", "FloatPow", "pow"],
    "min": ["Min", "min", "sym_min"],
    "max": ["Max", "max", "sym_max"],
    "floor": ["FloorToInt", "floor"],
    "ceil": ["CeilToInt", "ceiling", "ceil"],
    "trunc": ["TruncToInt", "TruncToFloat", "trunc", "int"],
    "round": ["RoundToInt", "round"],
    "sqrt": ["OpaqueUnaryFn_sqrt", "sqrt", "_sym_sqrt"],
    "abs": ["Abs", "abs"],
    "lt": ["StrictLessThan"],
    "le": ["LessThan"],
    "gt": ["StrictGreaterThan"],
    "ge": ["GreaterThan"],
    "eq": ["Equality", "Eq"],
    "ne": ["Unequality", "Ne"],
    "and": ["And"],
    "or": ["Or"],
    "not": ["Not", "sym_not"],
}
_OPERATION_OF = {function: operation for operation, functions in _FUNCTIONS.items() for function in functions}
_UNCHANGED = {"Integer", "ToFloat", "Identity", "float", "sym_float"}


class _NotAboutSizesError(Exception):
    """The condition is about strides, which a compiled model doesn't have, or about a size that a router chooses."""


def read_conditions(
    dimensions: Mapping[Size, str],
    ranges: Mapping[str, tuple[float | None, float | None]],
    guards: Iterable[str],
    assertions: Iterable[str],
    input_names: Sequence[str],
) -> tuple[Term, ...]:
    """`dimensions` has the SymPy expression of each free size, and `input_names` has every argument of the model."""
    reader = _Reader(input_names)
    conditions = list(reader.bind(dimensions))
    for text, (minimum, maximum) in ranges.items():
        for term in reader.terms([text]):
            # The minimum of a size such as 2 * s follows from the one that is assumed for s.
            if minimum is not None and minimum > value_of(term, reader.assumed_minimum):
                conditions.append(Operation("ge", (term, float(minimum))))
            if maximum is not None and math.isfinite(maximum):
                conditions.append(Operation("le", (term, float(maximum))))
    conditions += reader.terms([*guards, *assertions])
    return tuple(dict.fromkeys(conditions))


class _Reader:
    def __init__(self, input_names: Sequence[str]) -> None:
        self.input_names = input_names
        self.symbols: dict[str, Term] = {}
        self._minimums: dict[Size, float] = {}

    def assumed_minimum(self, size: Size) -> float:
        return self._minimums.get(size, ASSUMED_MINIMUM)

    def bind(self, dimensions: Mapping[Size, str]) -> Iterator[Term]:
        """Finds the size that each symbol stands for, and yields what the dimensions then require of each other."""
        for size, text in sorted(dimensions.items(), key=lambda item: not item[1].startswith("Symbol(")):
            unknown = {name for name in re.findall(r"Symbol\('(\w+)'", text) if name not in self.symbols}
            if text.startswith("Symbol("):
                self.symbols |= dict.fromkeys(unknown, size)
            else:
                if len(unknown) == 1:
                    self._solve(unknown.pop(), size, text)
                yield from (Operation("eq", (size, term)) for term in self.terms([text]))

    def _solve(self, symbol: str, size: Size, text: str) -> None:
        """Finds a symbol from a derived dimension such as 2 * s + 1, which torch.export requires to be linear."""
        self.symbols[symbol] = size
        for term in self.terms([text]):
            if set(sizes_in(term)) == {size}:
                offset, at_one = (float(value_of(term, lambda _, x=x: x)) for x in (0, 1))  # type: ignore[misc]
                self.symbols[symbol] = Operation("floor_div", (Operation("sub", (size, offset)), at_one - offset))
                self._minimums[size] = offset + ASSUMED_MINIMUM * (at_one - offset)
                return
        del self.symbols[symbol]

    def terms(self, texts: Iterable[str]) -> Iterator[Term]:
        for text in texts:
            try:
                yield self._term(ast.parse(text.strip(), mode="eval").body)
            except _NotAboutSizesError:
                continue
            except (
                SyntaxError,
                ValueError,
                LookupError,
                TypeError,
                OverflowError,
                RecursionError,
                MemoryError,
            ) as error:
                raise UnsupportedError(
                    f"the model was exported under a guard that mpkc can't read, {text[:200]!r}; "
                    "export it with fixed sizes"
                ) from error

    def _term(self, node: ast.expr) -> Term:
        match node:
            case ast.Constant(value=int() | float() as number) if math.isfinite(number):
                return float(number)
            case ast.Name(id="true" | "false" as word):
                return float(word == "true")
            case ast.Name(id=name) | ast.Call(ast.Name("Symbol"), [ast.Constant(value=str() as name)]):
                if name not in self.symbols:
                    raise _NotAboutSizesError
                return self.symbols[name]
            case ast.Call(ast.Name("Float"), [ast.Constant(value=str() as digits)]):
                return self._term(ast.Constant(float(digits)))
            case ast.Subscript(ast.Call(ast.Attribute(source, "size")), ast.Constant(value=int() as axis)):
                return Size(self._input_at(source), axis)
            case ast.Subscript(ast.Call(ast.Attribute(attr="stride"))) | ast.Call(ast.Attribute(attr="storage_offset")):
                raise _NotAboutSizesError
            case ast.UnaryOp(ast.USub(), operand):
                return Operation("sub", (0.0, self._term(operand)))
            case ast.UnaryOp(ast.Not(), operand):
                return self._operation("not", [operand])
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return self._operation(_OPERATORS[type(operator)], [left, right])
            case ast.BoolOp(operator, operands):
                return self._operation(_OPERATORS[type(operator)], operands)
            case ast.IfExp(condition, chosen, other):
                return self._operation("choose", [condition, chosen, other])
            case ast.Call(ast.Name(function) | ast.Attribute(attr=function), operands):
                is_unchanged = function in _UNCHANGED
                return self._term(operands[0]) if is_unchanged else self._operation(_OPERATION_OF[function], operands)
        raise ValueError("it is not arithmetic on sizes")

    def _operation(self, name: str, operands: Sequence[ast.expr]) -> Term:
        terms, arity = tuple(map(self._term, operands)), OPERATIONS[name].text.count("{")
        if arity == 2 and len(terms) > 2:
            return reduce(lambda left, right: Operation(name, (left, right)), terms)
        if len(terms) != arity:
            raise ValueError(f"{name} takes {arity} operands")
        return Operation(name, terms)

    def _input_at(self, source: ast.expr) -> str:
        """torch.export names an input after its path among the arguments: L['past'][0] becomes past_0."""
        keys: list[Any] = []
        while isinstance(source, ast.Subscript | ast.Attribute):
            keys.insert(0, source.attr if isinstance(source, ast.Attribute) else ast.literal_eval(source.slice))
            source = source.value
        if keys[0] == "flat_args":
            return self.input_names[int(keys[1])]
        # The path may start with the name of **kwargs, and a name that is taken gets a number.
        for path in (keys, keys[1:]):
            name = re.sub(r"\W", "_", "_".join(map(str, path))).lower()
            numbered = [other for other in self.input_names if re.fullmatch(rf"{name}_\d+", other)]
            if name in self.input_names or len(numbered) == 1:
                return name if name in self.input_names else numbered[0]
        raise LookupError("no input has this path")

"""Prints an operator's expressions as C++. Each part is computed once, in the outermost loop that can hold it."""

import math
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from mpkc.ir import index
from mpkc.ir.expression import Expr, parts_of
from mpkc.ir.functions import FUNCTIONS
from mpkc.ir.values import Activation, Constant, row_stride
from mpkc.ops.generated import ExpressionOperator, Function, Generated
from mpkc.ops.scan import NEW_STATE, OLD_STATE, Scan

MAX_PREFETCHED_BYTES = 1 << 20  # Of a larger constant, such as an embedding, a token mostly reads a small part.
_STATES = {OLD_STATE: "old_state", NEW_STATE: "new_state"}
_KINDS = {"bool": "bool", "int": "int64_t", "float": "float"}
_ELEMENTS = {"model": "Type", "fp32": "float", "int32": "int32_t", "int64": "int64_t", "bool": "bool"}
_ELEMENTS |= {"bf16": "Bf16", "fp16": "Fp16", "float": "AnyFloat", "int": "AnyInt"}


def literal(value: float) -> str:
    if isinstance(value, int):
        return str(value).lower()
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if math.isfinite(single):
        return f"{single!s}f"
    return "NAN" if math.isnan(single) else "INFINITY" if single > 0 else "-INFINITY"


def members(operator: ExpressionOperator, dtype: str) -> tuple[str, ...]:
    functions = (line for function in operator.functions() for line in _Printer(operator, dtype).function(function))
    return (*functions, *(_polling_members(operator) if operator.polls else ()))


def _copy_offsets(operator: ExpressionOperator) -> dict[Activation, int]:
    inputs = operator.polled_inputs()
    return dict(zip(inputs, accumulate((value.row_bytes() for value in inputs), initial=0), strict=False))


def _polling_members(operator: ExpressionOperator) -> list[str]:
    """Returns the functions that tasks/generic/polled_rows.cuh describes."""
    slots = {source: slot for slot, source in enumerate(operator.sources, 1)}
    rows = "".join(
        f", PolledRow<{_ELEMENTS[value.element]}, {value.width}, {slots[value]}, {offset}>{{}}"
        for value, offset in _copy_offsets(operator).items()
    )
    visits = [
        f"visit({slot}, {source.size_in_bytes});"
        for source, slot in slots.items()
        if isinstance(source, Constant) and source.size_in_bytes <= MAX_PREFETCHED_BYTES
    ]
    return [
        "static MPKC_DEVICE void copy_inputs(const Task& task, Compute& self) {",
        f"  copy_when_written(task, self{rows});",
        "}",
        "template <class Visit>",
        "static MPKC_DEVICE void for_each_constant(Visit visit) {",
        *_indented(visits),
        "}",
    ]


def _type(part: Expr) -> str:
    return "int" if part.bounds else _KINDS[part.kind]


def _has_reciprocal(part: Expr) -> bool:
    return part.op == "literal" and part.kind == "float" and 2**-100 < abs(part.detail) < 2**100


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


@dataclass
class _Scope:
    variable: Expr | None = None
    lines: list[str] = field(default_factory=list)
    names: dict[Expr, str] = field(default_factory=dict)


class _Printer:
    def __init__(self, operator: ExpressionOperator, dtype: str) -> None:
        self.operator, self.dtype, self.count = operator, dtype, 0
        self.tensors: list[Activation | Constant] = [operator.output, *operator.sources]
        self.top = _Scope()

    def function(self, function: Function) -> list[str]:
        slots = {part.detail + 1 for part in parts_of(function.roots) if part.op == "load" and part.detail >= 0}
        self.top.lines += [self._view(slot) for slot in sorted(slots | ({0} if function.place else set()))]
        parameters = [
            "const Frame& at",
            *(f"{_type(parameter)} {self._name(parameter, [self.top])}" for parameter in function.parameters),
        ]
        if function.lane:
            result, last = "Words4", f"return {self._piece(function.value, function.lane)};"
        elif isinstance(self.operator, Scan):
            # In the chunked form, which passes no state, four lanes share a token's vectors.
            parameters.insert(1, f"const ColumnLanes<kLength, {'kLanes' if function.states else 4}>& lanes")
            parameters += [f"const StateColumn<kLength, kLanes>& {_STATES[state]}" for state in function.states]
            result, last = "auto", self._pending(function) if function.place else self._scan_result(function)
        elif isinstance(self.operator, Generated) and function.place:
            parameters.insert(1, "const Lanes<kLanes>& lanes")
            inner, place = self.operator.inner, self._offset(0, function.place)
            both = ", ".join(self._lambda(inner, root, [self.top]) for root in (place, function.value))
            result, last = "void", f"lanes.store<{inner.extent}>(x0, {both});"
        elif function.place:
            result, last = "auto", self._pending(function)
        else:
            result, last = _type(function.value), f"return {self._name(function.value, [self.top])};"
        body = "\n".join([*self.top.lines, last]).split("\n")
        return [f"static MPKC_DEVICE {result} {function.name}({', '.join(parameters)}) {{", *_indented(body), "}"]

    def _pending(self, function: Function) -> str:
        assert function.place
        both = ", ".join(self._name(root, [self.top]) for root in (self._offset(0, function.place), function.value))
        return f"return Pending{{x0, {both}}};"

    def _scan_result(self, function: Function) -> str:
        if function.element:
            return f"return lanes.column_of({self._lambda(function.element, function.value, [self.top])});"
        return f"return {self._name(function.value, [self.top])};"

    def _view(self, slot: int) -> str:
        tensor = self.tensors[slot]
        element, access = _ELEMENTS[tensor.element], "buffer"
        if isinstance(tensor, Activation) and tensor in (offsets := _copy_offsets(self.operator)):
            return f"const auto x{slot} = at.copy_at<{element}>({offsets[tensor]});"
        if isinstance(tensor, Activation) and not tensor.rows:
            in_panels = self.operator.is_prefill and tensor.element != "fp32"
            element, access = f"{element}, {tensor.width}", "panel_row" if in_panels else "row_of"
        elif isinstance(tensor, Activation) and tensor.port:
            access = "port"
        return f"const auto x{slot} = at.{access}<{element}>({slot});"

    def _offset(self, slot: int, at: Expr) -> Expr:
        """The offset differs from the index, because the rows of a buffer are padded."""
        tensor = self.tensors[slot]
        if isinstance(tensor, Constant) or tensor.rows <= 1 or tensor.port:
            return at
        return index.flat(index.unflat(at, (tensor.rows, tensor.width)), (tensor.rows, row_stride(tensor.width)))

    def _piece(self, value: Expr, lane: Expr) -> str:
        if value.op == "load" and self.tensors[value.detail + 1].element in ("model", self.dtype):
            at = self._offset(value.detail + 1, value.args[0])
            if index.is_run(at, lane):
                return f"x{value.detail + 1}.piece({self._name(index.total([(at, 1), (lane, -1)]), [self.top])})"
        return f"narrow_piece<Type>({self._lambda(lane, value, [self.top])})"

    def _lambda(self, variable: Expr, body: Expr, scopes: list[_Scope]) -> str:
        inner = _Scope(variable)
        result = self._name(body, [*scopes, inner])
        lines = "\n".join([*inner.lines, f"return {result};"]).split("\n")
        parameter = "LoopIndex" if isinstance(self.operator, Scan) else "int"
        return "\n".join([f"[&]({parameter} {variable.detail[0]}) -> {_type(body)} {{", *_indented(lines), "}"])

    def _name(self, part: Expr, scopes: list[_Scope]) -> str:
        if part.op == "variable":
            return str(part.detail[0])
        if part.op == "given":
            return f"at.{part.detail}()" if part.bounds else str(part.detail)
        if part.op == "literal":
            return f"int64_t({part.detail % 2**64}ull)" if part.kind == "int" else literal(part.detail)
        while len(scopes) > 1 and scopes[-1].variable not in part.free:
            scopes = scopes[:-1]
        scope = scopes[-1]
        if part not in scope.names:
            code = self._code(part, scopes)
            scope.names[part], self.count = f"t{self.count}", self.count + 1
            scope.lines.append(f"const {_type(part)} {scope.names[part]} = {code};")
        return scope.names[part]

    def _code(self, part: Expr, scopes: list[_Scope]) -> str:
        if part.op == "reduce":
            variable, body = part.args
            shared = len(scopes) == 1 and isinstance(self.operator, Generated | Scan)
            kind = f"{part.detail.capitalize()}<{_KINDS[body.kind]}>, {variable.extent}"
            return f"{'lanes.reduce' if shared else 'reduce_alone'}<{kind}>({self._lambda(variable, body, scopes)})"
        if part.op == "load" and part.detail in _STATES:
            return f"{_STATES[part.detail]}[{self._name(part.args[0], scopes)}]"
        if part.op == "load":
            return f"x{part.detail + 1}[{self._name(self._offset(part.detail + 1, part.args[0]), scopes)}]"
        names = [self._name(argument, scopes) for argument in part.args]
        match part.op:
            case "index":
                terms = [
                    name if factor == 1 else f"{name} * {factor}"
                    for name, factor in zip(names, part.detail[0], strict=True)
                ]
                return " + ".join([*terms, str(part.detail[1])] if part.detail[1] or not terms else terms)
            case "quotient" | "remainder":
                return f"uint32_t({names[0]}) {'/' if part.op == 'quotient' else '%'} {part.detail}u"
            case "clamp":
                return f"clamp_index({names[0]}, {part.detail})"
            case "checked":
                return f"at.checked({names[0]}, {part.detail})"
            case "nonzero" | "poisoned":
                return f"at.{part.op}({names[0]})"
            case "cast":
                return f"{_KINDS[part.kind]}({names[0]})"
            # A scan's loop is bound by its instructions, so there a product may fuse with the sum that follows, and
            # a constant divisor becomes a factor.
            case "mul" if part.kind == "float" and not isinstance(self.operator, Scan):
                return f"ptx::multiply({names[0]}, {names[1]})"
            case "div" if isinstance(self.operator, Scan) and _has_reciprocal(part.args[1]):
                return f"{names[0]} * {literal(1 / part.args[1].detail)}"
            case "add" | "sub" | "mul" | "neg" if part.kind == "int":
                # Unsigned arithmetic wraps around, where a signed overflow would be undefined.
                return f"int64_t({FUNCTIONS[part.op].cuda.format(*(f'uint64_t({name})' for name in names))})"
        if not all(argument.bounds for argument in part.args) or part.kind != "bool":
            names = [
                f"int64_t({name})" if argument.kind == "int" and argument.bounds else name
                for name, argument in zip(names, part.args, strict=True)
            ]
        return FUNCTIONS[part.op].cuda.format(*names)

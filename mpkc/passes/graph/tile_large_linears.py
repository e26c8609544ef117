"""Gives a general program's linears of many rows the matmul of prefill steps, whose input lies in panels."""

from dataclasses import replace

from mpkc.ir.formula import tensors_of
from mpkc.ir.graph import Graph
from mpkc.ir.operator import Operator
from mpkc.ir.values import Activation
from mpkc.ops.linear import Linear
from mpkc.ops.norm import InputNorm
from mpkc.ops.prefill_linear import PrefillLinear
from mpkc.ops.prefill_rows import PrefillElementwise, PrefillNorm
from mpkc.passes.graph.choose_matmuls import MatmulChooser

# The decode kernel streams the weights for every 16 rows. Up to here that costs less than a copy into panels.
MAX_DECODE_KERNEL_ROWS = 64


def tile_large_linears(graph: Graph, chooser: MatmulChooser) -> Graph:
    users = graph.users()
    in_panels: dict[tuple[Activation, InputNorm | None], Activation] = {}
    operators: list[Operator] = []
    for linear in graph.operators:
        if not isinstance(linear, Linear) or linear.output.rows <= MAX_DECODE_KERNEL_ROWS:
            operators.append(linear)
            continue
        source, norm, output = linear.input, linear.norm, linear.output
        if (source, norm) not in in_panels:
            copy = in_panels[source, norm] = replace(source, name=f"{output.name}.input", layout="panels")
            if norm:
                operators.append(PrefillNorm(linear.name, copy, norm.formula, source, norm.epsilon, bool(norm.bias)))
            else:
                operators.append(PrefillElementwise(linear.name, copy, source))
        if all(_only_multiplies(user, output) for user in users[output]):
            output = in_panels[linear.output, None] = replace(output, layout="panels")
        tile_tokens, granule, _ = chooser.method(linear, output.rows)
        method = {"tile_tokens": tile_tokens, "granule": granule}
        operators.append(PrefillLinear.of(linear, output=output, input=in_panels[source, norm], norm=None, **method))
    return graph.with_operators(operators)


def _only_multiplies(user: Operator, value: Activation) -> bool:
    return isinstance(user, Linear) and not user.norm and value not in tensors_of(user.formula)

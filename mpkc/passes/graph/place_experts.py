"""Shortens the gap in which the loaders wait for a router, and gives them something to do in it."""

from dataclasses import replace

from mpkc.ir.graph import Graph
from mpkc.ir.operator import Operator
from mpkc.ops.experts import ExpertDown, ExpertLinear, ExpertUp
from mpkc.ops.linear import Linear


def place_experts(graph: Graph) -> Graph:
    """A router runs as early as it can, so that a shared expert's weights stream meanwhile. An ExpertUp comes just
    before its ExpertDown, because a worker holds one list of experts at a time.
    """
    operators, users = list(graph.operators), graph.users()
    producers = {operator.output: operator for operator in operators}

    def place_of(operator: Operator) -> int:
        return next(place for place, other in enumerate(operators) if other is operator)

    for down in [operator for operator in operators if isinstance(operator, ExpertDown)]:
        router, up = producers[down.logits], producers[down.input]
        assert isinstance(up, ExpertUp)
        operators.pop(place_of(router))
        operators.insert(max((place_of(producers[value]) + 1 for value in router.inputs()), default=0), router)
        operators.pop(place_of(up))
        later = (linear for linear in operators[place_of(down) :] if type(linear) is Linear)
        ahead = next((linear.streamed for linear in later), None)
        operators.insert(place_of(down), replace(up, ahead=ahead))

    # All layers prefetch equally much, and so share their code. A task's first run in a step takes microseconds longer.
    aheads = [operator.ahead for operator in operators if isinstance(operator, ExpertUp) and operator.ahead]
    weights = min((matrix.rows * matrix.columns for matrix in aheads), default=0)
    operators = [replace(op, ahead_weights=weights) if isinstance(op, ExpertUp) else op for op in operators]

    # Rounded to 16 bits, the logits of many experts would often tie.
    exact = {
        linear.output: replace(linear.output, element="fp32")
        for linear in operators
        if type(linear) is Linear
        and all(
            isinstance(user, ExpertLinear) and user.logits == linear.output != user.input
            for user in users[linear.output]
        )
    }

    def with_exact_logits(operator: Operator) -> Operator:
        if isinstance(operator, ExpertLinear):
            return replace(operator, logits=exact.get(operator.logits, operator.logits))
        return replace(operator, output=exact[operator.output]) if operator.output in exact else operator

    return graph.with_operators(map(with_exact_logits, operators))

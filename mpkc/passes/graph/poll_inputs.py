"""Lets tasks poll their data in place of an event's counter, which saves a fence and a trip to L2 at each sync.

A polled value has a buffer of its own, which holds a reserved NaN until it is written.
"""

from dataclasses import replace

from mpkc.ir.graph import Graph
from mpkc.ir.operator import Operator
from mpkc.ir.values import Activation
from mpkc.ops.attention import Attention
from mpkc.ops.experts import ExpertDown, ExpertUp
from mpkc.ops.generated import ExpressionOperator, Generated
from mpkc.ops.head_linear import HeadLinear
from mpkc.ops.linear import Linear
from mpkc.ops.scan import Scan
from mpkc.ops.tokens import Embed, Rearm


def poll_inputs(graph: Graph) -> Graph:
    """This suits decode steps of one token. With more, the polls would crowd out the stores that they wait for."""
    if graph.dtype == "fp32":
        return graph
    users = graph.users()
    values = [operator.output for operator in graph.operators if _stores_for_polls(operator)]
    while True:
        polled = set(values)
        pollers = {
            operator.output
            for operator in graph.operators
            if _can_poll(operator) and polled.issuperset(operator.inputs())
        }
        values = [value for value in values if all(user.output in pollers for user in users[value])]
        if len(values) == len(polled):
            break
    if not values:
        return graph
    *body, sample = (
        replace(operator, polls=True)
        if isinstance(operator, Linear | Attention | ExpressionOperator) and operator.output in pollers
        else operator
        for operator in graph.operators
    )
    rearm = Rearm("rearm", Activation("rearmed", 1, element="none"), sample.inputs()[0], tuple(values))
    return graph.with_operators([*body, rearm, sample])


def _stores_for_polls(operator: Operator) -> bool:
    is_head = isinstance(operator, Linear) and operator.argmax
    kinds = Embed, Linear, Attention, ExpertUp, ExpertDown, HeadLinear, Generated, Scan
    return type(operator) in kinds and operator.output.element in ("model", "fp32") and not is_head


def _can_poll(operator: Operator) -> bool:
    if isinstance(operator, Linear):
        return not (operator.norm and operator.norm.bias)  # A LayerNorm reads its input twice.
    if isinstance(operator, Generated | Scan):
        return operator.fits_scratch() and not operator.is_one_token
    return type(operator) is Attention

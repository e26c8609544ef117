"""Gives operators the implementation that was chosen for them."""

from dataclasses import replace

from mpkc.ir.choices import Choices
from mpkc.ir.graph import Graph
from mpkc.ir.operator import Operator
from mpkc.ops.attention import Attention
from mpkc.ops.linear import Linear


def apply_choices(graph: Graph, choices: Choices) -> Graph:
    def chosen(operator: Operator) -> Operator:
        if type(operator) is Attention:
            return replace(operator, least_spans=choices.attention_spans)
        if type(operator) is not Linear or graph.ranks > 1:  # With ranks, a put has a copy of its linear.
            return operator
        groups, tiles = (
            choices.pass_groups.get(operator.shape, 0),
            0 if operator.argmax else choices.tiles.get(operator.shape, 0),
        )
        return replace(operator, most_groups=groups, most_tiles=tiles)

    return graph.with_operators(map(chosen, graph.operators))

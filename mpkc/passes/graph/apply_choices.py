"""Gives operators the implementation that was chosen for them."""

from dataclasses import replace

from mpkc.ir.choices import Choices
from mpkc.ir.graph import Graph
from mpkc.ir.operator import Operator
from mpkc.ops.attention import Attention
from mpkc.ops.linear import Linear


def apply_choices(graph: Graph, choices: Choices) -> Graph:
    def chosen(own: Operator) -> Operator:
        if type(own) is Attention:
            return replace(own, least_spans=choices.attention_spans)
        if type(own) is not Linear or graph.ranks > 1:  # there a put has a copy of its linear
            return own
        groups, tiles = choices.pass_groups.get(own.shape, 0), 0 if own.argmax else choices.tiles.get(own.shape, 0)
        return replace(own, most_groups=groups, most_tiles=tiles)

    return graph.with_operators(map(chosen, graph.operators))

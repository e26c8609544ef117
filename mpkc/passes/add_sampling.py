"""Closes a decoder's loop: the output head starts the argmax, and one task finishes it."""

from dataclasses import replace

from mpkc.errors import UnsupportedError
from mpkc.ir.graph import Graph
from mpkc.ops.linear import Linear
from mpkc.ops.tokens import Sample


def add_sampling(graph: Graph) -> Graph:
    if not graph.is_decoder:
        return graph
    *body, head, output = graph.operators
    if not isinstance(head, Linear) or len(head.matrices) != 1:
        raise UnsupportedError(f"a decoder's logits must come from one linear layer, and these come from {head.name}")
    return graph.with_operators([*body, replace(head, argmax=True), Sample("argmax", output.output, head.output)])

"""Closes a decoder's loop: the output head starts the argmax, and one task finishes it."""

from dataclasses import replace

from mpkc.ir.graph import Graph
from mpkc.ir.operator import Operator
from mpkc.ir.values import Activation
from mpkc.ops.linear import Linear
from mpkc.ops.tokens import Publish, Sample


def add_sampling(graph: Graph) -> Graph:
    if not graph.is_decoder:
        return graph
    *body, head, output = graph.operators
    if type(head) is Linear and len(head.matrices) == 1:
        return graph.with_operators([*body, replace(head, argmax=True), Sample("argmax", output.output, head.output)])
    return graph.with_operators([*body, head, *sampled(head.output, output.output)])


def sampled(logits: Activation, output: Activation) -> list[Operator]:
    """For logits that lie in a buffer."""
    candidates = Activation(f"{logits.name}.best", logits.width)
    return [Publish("logits", candidates, logits), Sample("argmax", output, candidates, is_published=True)]

"""Lets small linears of one input run side by side, each on its share of the workers.

Their weights are in the rings before the input is ready. So a task's time is mostly that of reading its input, which a
worker would otherwise spend once for each of them.
"""

from collections import defaultdict
from dataclasses import replace

from mpkc.ir.graph import Graph
from mpkc.ops.experts import ExpertLinear
from mpkc.ops.linear import Linear

MAX_WEIGHTS_A_WORKER = 48 * 1024


def share_workers(graph: Graph, workers: int) -> Graph:
    if not graph.is_decoder:
        return graph
    # A router keeps its many small tiles, because the loaders wait for it.
    routed = {operator.logits for operator in graph.operators if isinstance(operator, ExpertLinear)}
    of_input = defaultdict(list)
    for linear in graph.operators:
        if type(linear) is Linear and not (linear.argmax or linear.output in routed):
            of_input[linear.input].append(linear)
    shared = {}
    for source, linears in of_input.items():
        weight_rows = sum(linear.streamed.rows for linear in linears)
        if len(linears) > 1 and weight_rows * source.width <= MAX_WEIGHTS_A_WORKER * workers:
            for linear in linears:
                share = max(workers * linear.streamed.rows // weight_rows, 1)
                shared[linear.output] = replace(linear, most_tiles=linear.most_tiles or share)
    return graph.with_operators(shared.get(operator.output, operator) for operator in graph.operators)

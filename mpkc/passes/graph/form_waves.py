"""Groups a general program's operators into waves. Those of one wave share the workers, and run side by side."""

from collections import defaultdict
from dataclasses import replace
from itertools import groupby

from mpkc.ir.graph import Graph, Share
from mpkc.ir.operator import Operator
from mpkc.ir.values import Activation


def form_waves(graph: Graph, workers: int) -> Graph:
    waves = _earliest_waves(graph)
    operators = sorted(graph.operators, key=lambda operator: waves[operator.output])
    shares: list[Share] = []
    for wave, members in groupby(operators, key=lambda operator: waves[operator.output]):
        tilings = [(operator, operator.tiles(operator.output.rows, workers)) for operator in members]
        costs = [sum(map(operator.cost, tiles)) for operator, tiles in tilings]
        all_fit = sum(len(tiles) for _, tiles in tilings) <= workers
        shares += [Share(wave, workers if all_fit else max(round(workers * cost / sum(costs)), 1)) for cost in costs]
    return replace(graph, operators=tuple(operators), shares=tuple(shares))


def _earliest_waves(graph: Graph) -> dict[Activation, int]:
    # What changes a caller's tensor follows all that read its old value.
    old_readers: defaultdict[int, list[Operator]] = defaultdict(list)
    written = {operator.output for operator in graph.operators}
    for operator in graph.operators:
        for value in operator.inputs():
            if value.port and value not in written:
                old_readers[value.port.number].append(operator)
    waves: dict[Activation, int] = {}
    while True:
        before = dict(waves)
        for operator in graph.operators:
            port = operator.output.port
            earlier = [*operator.inputs(), *(reader.output for reader in (old_readers[port.number] if port else ()))]
            waves[operator.output] = 1 + max((waves.get(value, -1) for value in earlier), default=-1)
        if waves == before:
            return waves

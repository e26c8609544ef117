"""Cuts each operator into tasks, and records the regions that they touch. Equal layers are cut once."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from mpkc.ir.graph import Graph
from mpkc.ir.operator import Operator
from mpkc.ir.plan import MemoryPlan
from mpkc.ir.regions import Access, Region
from mpkc.ir.rewrite import without_names
from mpkc.ir.tgraph import Task, TGraph
from mpkc.ir.values import Activation
from mpkc.support.limits import MOST_TASKS, require_within

WHOLE = Region(0, 2**31, 0, 2**31)
EXPERT_LISTS = 2**31  # This buffer stands for the shared memory in which workers list the chosen experts.


class _Tile(NamedTuple):
    region: Region
    cost: int
    reads: list[tuple[Activation, Region]]


def tile(graph: Graph, memory: MemoryPlan, rows: int, workers: int, whole_events: bool = False) -> TGraph:
    """With `whole_events`, a task waits for all tiles of its inputs.

    KV caches need no regions. A decode step reads only what earlier steps wrote, and in a prefill step the task that
    appends a token's key also writes its query.
    """

    @cache
    def tiles_of(stand_in: Operator, extent: tuple[int, int]) -> list[_Tile]:
        regions = stand_in.tiles(*extent)
        require_within(len(regions), MOST_TASKS, "a step has {} tasks or more")
        return [_Tile(region, stand_in.cost(region), stand_in.regions_read(region)) for region in regions]

    @cache
    def accesses_of(
        stand_in: Operator, extent: tuple[int, int], placement: tuple[tuple[Activation, int], ...]
    ) -> list[tuple[Access, ...]]:
        tiles = tiles_of(stand_in, extent)
        return list(_accesses(stand_in, tiles, dict(placement), graph.is_general, whole_events))

    tasks: list[Task] = []
    for index, (operator, extent) in enumerate(zip(graph.operators, graph.extents(rows, workers), strict=True)):
        stand_in, originals = without_names(operator)
        tiles = tiles_of(stand_in, extent)
        require_within(len(tasks) + len(tiles), MOST_TASKS, "a step has {} tasks or more")
        placement = tuple((name, memory.buffers[value]) for name, value in originals.items() if value in memory.buffers)
        accesses = accesses_of(stand_in, extent, placement)
        wave = graph.shares[index].wave if graph.shares else index + operator.beside_next
        polls = frozenset(memory.buffers[value] for value in operator.polled_inputs())
        traits = operator.data_dependent, operator.pooled, wave, operator.routing, operator.exchange, polls
        tasks += [
            Task(index, number, region, cost, accesses[number], *traits)
            for number, (region, cost, _) in enumerate(tiles)
        ]
    return TGraph(rows, tuple(tasks))


def _accesses(
    operator: Operator, tiles: list[_Tile], buffers: Mapping[Activation, int], is_general: bool, whole_events: bool
) -> Iterator[tuple[Access, ...]]:
    common = [Access(buffers[value], WHOLE, True) for value in operator.overwritten()]
    if operator.routing:
        common.append(Access(EXPERT_LISTS, WHOLE, operator.routing == "lists"))
    output = buffers.get(operator.output)
    for number, (written, _, reads) in enumerate(tiles):
        if is_general:
            # An index may be anything there, so a task waits for all that write a tensor. Their tiles are disjoint.
            reads, written = [(value, WHOLE) for value in operator.inputs()], Region(0, 1, number, 1)
        accesses = [Access(buffers[value], WHOLE if whole_events else region, False) for value, region in reads]
        if output is not None:
            accesses.append(Access(output, written, True))
        yield (*accesses, *common)

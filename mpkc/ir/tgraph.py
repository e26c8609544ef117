"""The TGraph: tasks, each one tile of an operator on one SM, and the events that order them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import networkx as nx

from mpkc.ir.regions import Access, Region, TaskSet, earlier_conflicts

# A task that lists a layer's chosen experts keeps that list in its worker, for a task that follows it there.
Routing: TypeAlias = Literal["lists", "follows"]


class Exchange(NamedTuple):
    """A task of an all-reduce. It puts its tile into the other ranks' inbox, or waits for their puts and sums them."""

    name: str
    inbox: int
    puts: bool


@dataclass(frozen=True)
class Task:
    operator: int | None = None  # an empty task has none
    tile: int = 0
    region: Region = Region(0, 0, 0, 0)  # noqa: RUF009 (a tuple)
    cost: int = 0
    accesses: tuple[Access, ...] = ()
    data_dependent: bool = False
    pooled: bool = False
    wave: int | None = None  # the tasks of one wave should run on different workers
    routing: Routing | None = None
    exchange: Exchange | None = None
    polls: frozenset[int] = frozenset()  # the buffers that it reads until they have been written


class Event(NamedTuple):
    """Fires when all its producers have run. It stands for every pair of a producer and a consumer."""

    producers: frozenset[int]
    consumers: frozenset[int]

    @staticmethod
    def between(producers: Iterable[int], consumers: Iterable[int]) -> "Event":
        return Event(frozenset(producers), frozenset(consumers))


# Tasks are nodes by their index.
Node: TypeAlias = int | Event


@dataclass(frozen=True)
class TGraph:
    rows: int
    tasks: tuple[Task, ...]  # in program order, then the empty ones
    events: tuple[Event, ...] = ()
    pairs: int = 0  # of tasks that must be ordered
    direct_pairs: int = 0  # those that no other path implies
    order: tuple[int, ...] = ()  # of the tasks, once linearized; the last event then ends the step
    jit: frozenset[int] = frozenset()  # the tasks that schedulers hand out at run time
    workers: tuple[int | None, ...] = ()  # of each other task, once scheduled

    def network(self) -> "nx.DiGraph[Node]":
        """The bipartite graph."""
        network: nx.DiGraph[Node] = nx.DiGraph()
        network.add_nodes_from(range(len(self.tasks)))
        for event in self.events:
            network.add_edges_from((task, event) for task in sorted(event.producers))
            network.add_edges_from((event, task) for task in sorted(event.consumers))
        return network

    def queues(self) -> list[list[int]]:
        """The tasks of each worker that has any, in the order in which it runs them."""
        queues = defaultdict(list)
        for task in self.order:
            if task not in self.jit:
                queues[self.workers[task]].append(task)
        return list(queues.values())

    def conflicts(self) -> list[TaskSet]:
        """For each task, those that must run before it."""
        return earlier_conflicts([(task.operator, task.accesses) for task in self.tasks])

    def __str__(self) -> str:
        lines = [f"rows {self.rows}, tasks {len(self.tasks)}, events {len(self.events)}, pairs {self.pairs}"]
        for index in self.order or range(len(self.tasks)):
            task = self.tasks[index]
            work = "empty" if task.operator is None else f"operator {task.operator} {task.region}"
            place = (
                " just in time" if index in self.jit else f" on worker {self.workers[index]}" if self.workers else ""
            )
            lines.append(f"task {index}: {work}{place}")
        for index, event in enumerate(self.events):
            lines.append(f"event {index}: {_ranges(event.producers)} -> {_ranges(event.consumers) or 'end'}")
        return "\n".join(lines) + "\n"


def _ranges(tasks: frozenset[int]) -> str:
    firsts = sorted(task for task in tasks if task - 1 not in tasks)
    lasts = sorted(task for task in tasks if task + 1 not in tasks)
    return " ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))

"""The TGraph: tasks, each one tile of an operator on one SM, and the events that order them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from mpkc.ir.regions import Access, Region, TaskSet, earlier_conflicts

# A task that lists a layer's chosen experts keeps that list in its worker, for a task that follows it there.
Routing: TypeAlias = Literal["lists", "follows"]


class Exchange(NamedTuple):
    """A task of an all-reduce. It puts its tile into the other ranks' inbox, or waits for their puts and sums them."""

    name: str
    inbox: int
    puts: bool


class Task(NamedTuple):
    operator: int | None = None  # An empty task has none.
    tile: int = 0
    region: Region = Region(0, 0, 0, 0)
    cost: int = 0
    accesses: tuple[Access, ...] = ()
    data_dependent: bool = False
    pooled: bool = False
    wave: int | None = None  # The tasks of one wave should run on different workers.
    routing: Routing | None = None
    exchange: Exchange | None = None
    polls: frozenset[int] = frozenset()  # The task reads these buffers until they have been written.
    early_reads: tuple[Access, ...] = ()  # Its loader makes these without waiting for its event.


class Event(NamedTuple):
    """An event fires when all its producers have run. It stands for every pair of a producer and a consumer."""

    producers: frozenset[int]
    consumers: frozenset[int]

    @staticmethod
    def between(producers: Iterable[int], consumers: Iterable[int]) -> "Event":
        return Event(frozenset(producers), frozenset(consumers))


@dataclass(frozen=True)
class TGraph:
    rows: int
    tasks: tuple[Task, ...]  # They are in program order, and the empty ones come last.
    events: tuple[Event, ...] = ()
    pairs: int = 0  # This many pairs of tasks must be ordered.
    direct_pairs: int = 0  # This many of those are implied by no other path.
    order: tuple[int, ...] = ()  # `linearize` sets it, and adds a last event that ends the step.
    jit: frozenset[int] = frozenset()  # Schedulers hand these tasks out at run time.
    workers: tuple[int | None, ...] = ()  # `schedule` gives every other task a worker.

    def queues(self) -> list[list[int]]:
        """Gives the tasks of each worker that has any, in the order in which it runs them."""
        queues = defaultdict(list)
        for task in self.order:
            if task not in self.jit:
                queues[self.workers[task]].append(task)
        return list(queues.values())

    def waits(self) -> dict[int, int]:
        """Gives the event that each task waits for, if there is one. The tGraph must be normalized."""
        return {task: number for number, event in enumerate(self.events) for task in event.consumers}

    def triggers(self) -> dict[int, int]:
        """Gives the event that each task triggers, likewise."""
        return {task: number for number, event in enumerate(self.events) for task in event.producers}

    def conflicts(self) -> list[TaskSet]:
        """Gives, for each task, the tasks that must run before it."""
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

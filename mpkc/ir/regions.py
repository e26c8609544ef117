"""Rectangles of activations, and which tasks conflict over them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple, TypeAlias

# A set of tasks, as the bits of an integer.
TaskSet: TypeAlias = int


class Region(NamedTuple):
    row: int
    rows: int
    column: int
    columns: int

    def overlaps(self, other: "Region") -> bool:
        return (
            self.row < other.row + other.rows
            and other.row < self.row + self.rows
            and self.column < other.column + other.columns
            and other.column < self.column + self.columns
        )

    def __str__(self) -> str:
        return f"[{self.row}:{self.row + self.rows}, {self.column}:{self.column + self.columns}]"


class Access(NamedTuple):
    buffer: int
    region: Region
    writes: bool

    def conflicts_with(self, other: "Access") -> bool:
        return self.buffer == other.buffer and (self.writes or other.writes) and self.region.overlaps(other.region)


def members(tasks: TaskSet) -> Iterator[int]:
    while tasks:
        top = tasks.bit_length() - 1
        yield top
        tasks ^= 1 << top


def earlier_conflicts(tasks: Sequence[tuple[int | None, Sequence[Access]]]) -> list[TaskSet]:
    """For each (operator, accesses) in program order, the tasks of earlier operators that it conflicts with.

    Tasks with an equal access form one group, so the work grows with the groups and not with the pairs.
    """
    groups: dict[Access, TaskSet] = dict.fromkeys((access for _, own in tasks for access in own), 0)
    rivals = _rivals(groups)
    conflicts: list[TaskSet] = []
    for _, run in groupby(tasks, key=lambda task: task[0]):
        accesses = [task[1] for task in run]
        earlier = dict.fromkeys((access for own in accesses for access in own), 0)
        for access in earlier:
            for other in rivals[access]:
                earlier[access] |= groups[other]
        for own in accesses:
            found = 0
            for access in own:
                found |= earlier[access]
                groups[access] |= 1 << len(conflicts)
            conflicts.append(found)
    return conflicts


def _rivals(accesses: Iterable[Access]) -> dict[Access, list[Access]]:
    """Those that each conflicts with. Many buffers are used alike, and are worked out once."""

    @cache
    def places(uses: tuple[Access, ...]) -> list[list[int]]:
        return [[place for place, other in enumerate(uses) if use.conflicts_with(other)] for use in uses]

    of_buffer: defaultdict[int, list[Access]] = defaultdict(list)
    for access in accesses:
        of_buffer[access.buffer].append(access)
    return {
        access: [own[place] for place in found]
        for own in of_buffer.values()
        for access, found in zip(own, places(tuple(Access(0, use.region, use.writes) for use in own)), strict=True)
    }

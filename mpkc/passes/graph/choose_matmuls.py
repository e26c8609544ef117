"""Chooses the method of each prefill matmul: whole tiles or stream-K, and the size of a tile.

It takes the method that a model of an H100 predicts to be fastest, unless the Choices name another.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from math import gcd
from typing import NamedTuple, TypeVar

from mpkc._runtime import MAX_CHOSEN, MAX_PREFILL_TOKENS, PANEL_ROWS, UNIT_COLUMNS
from mpkc.ir.choices import TILE_TOKENS, Choices
from mpkc.ops.experts import ExpertUp
from mpkc.ops.linear import Linear
from mpkc.ops.prefill_epilogue import TILE_WEIGHT_ROWS
from mpkc.ops.prefill_linear import MAX_PARTS, rounds_of
from mpkc.ops.tiling import grid_tiles
from mpkc.support.arrays import ceil_div
from mpkc.target import Launch, Target

T = TypeVar("T")

GRANULES = (128, 64, 32)
# With one size for all buckets, the emulator's library has few kernels to build.
EMULATOR_TILE_TOKENS = 64
# Up to this many tokens, the tensor cores keep up with the memory bus.
MEMORY_BOUND_TOKENS = 64
EXPERT_TILE_TOKENS = (MEMORY_BOUND_TOKENS, PANEL_ROWS)
MIN_STAGES_FOR_256 = 8

# These times are in microseconds, and the rates in bytes a microsecond.
ROUND_A_TOKEN = 1.4 / 256
MIN_ROUND = 0.65  # Decoding a round's weights takes this long.
TILE_START, EPILOGUE_A_TOKEN = 0.5, 6 / 256
SYNC = 3.7
SM_RATE, DRAM_RATE, L2_RATE = 66e3, 3e6, 4e6


class Method(NamedTuple):
    tile_tokens: int
    granule: int = TILE_WEIGHT_ROWS  # A task has a multiple of this many weight rows.
    quota: int = 0  # With stream-K, a task has this many rounds.


class _Problem(NamedTuple):
    rows: int
    weight_rows: int
    rounds: int
    weight_bytes: int
    segments: int
    workers: int


@dataclass(frozen=True)
class MatmulChooser:
    target: Target
    choices: Choices
    launch: Launch

    def methods(self, linear: Linear, rows: int, min_granule: int = 0) -> list[Method]:
        """Returns the methods that the linear can take, the one that is predicted to be fastest first."""
        weight_rows, segments = linear.output.width * len(linear.matrices), linear.segments
        problem = _Problem(
            rows, weight_rows, rounds_of(linear), linear.streamed.size_in_bytes, segments, self.target.workers
        )
        if linear.argmax:  # The head mostly has a few of the step's tokens.
            problem = problem._replace(rows=min(rows, MEMORY_BOUND_TOKENS))
        may_split = not (linear.argmax or linear.borrows or linear.output.rows) and weight_rows % TILE_WEIGHT_ROWS == 0
        return _ranked(problem, self._max_tile_tokens(linear), min_granule, may_split)

    def method(self, linear: Linear, rows: int, min_granule: int = 0) -> Method:
        methods = self.methods(linear, rows, min_granule)
        is_split, tokens = (_asked(table, rows, linear) for table in (self.choices.stream_k, self.choices.tile_tokens))
        if self.target.design.name == "host" and not is_split and not tokens:
            return Method(EMULATOR_TILE_TOKENS, max(GRANULES[-1], min_granule))
        methods = [method for method in methods if bool(method.quota) == is_split] or methods
        return next((method for method in methods if method.tile_tokens == tokens), methods[0])

    def expert_tile_tokens(self, up: ExpertUp, rows: int) -> int:
        """A tile should hold most experts' tokens, because each further batch reads the expert's weights again."""
        pairs = rows * up.router.chosen
        if pairs > MEMORY_BOUND_TOKENS * MAX_PREFILL_TOKENS * MAX_CHOSEN // PANEL_ROWS:
            return PANEL_ROWS  # The list of batches has no room for smaller ones.
        if self.target.design.name == "host":
            default = EMULATOR_TILE_TOKENS
        else:
            default = MEMORY_BOUND_TOKENS if 2 * pairs <= MEMORY_BOUND_TOKENS * up.router.experts else PANEL_ROWS
            default = min(default, rows)
        asked = _asked(self.choices.tile_tokens, rows, up)
        return asked if asked and asked in EXPERT_TILE_TOKENS else default

    def _max_tile_tokens(self, linear: Linear) -> int:
        """The largest tile needs a wgmma kernel's registers, and more stages than a ring that is shared has."""
        has_room = self.launch == "aot" and self.choices.ring_pages >= MIN_STAGES_FOR_256
        return TILE_TOKENS[-1] if self.target.design.has_wgmma and has_room and not linear.borrows else PANEL_ROWS


def _asked(table: Mapping[str, T], rows: int, linear: Linear) -> T | None:
    return table.get(f"{rows}x{linear.shape}", table.get(str(rows)))


@cache
def _ranked(problem: _Problem, max_tile_tokens: int, min_granule: int, may_split: bool) -> list[Method]:
    return sorted(_methods(problem, max_tile_tokens, min_granule, may_split), key=lambda method: _time(problem, method))


def _methods(problem: _Problem, max_tile_tokens: int, min_granule: int, may_split: bool) -> Iterator[Method]:
    for tokens in reversed(TILE_TOKENS):
        if tokens > max_tile_tokens or (tokens >= 2 * problem.rows and tokens > TILE_TOKENS[0]):
            continue
        yield from (Method(tokens, granule) for granule in GRANULES if granule >= min_granule)
        if may_split and tokens >= problem.rows:
            yield from (Method(tokens, quota=quota) for quota in _quotas(problem))


def _quotas(problem: _Problem) -> list[int]:
    """Gives the least quota, and the least with which no task has parts of two tiles."""
    even_share = ceil_div(problem.weight_rows // TILE_WEIGHT_ROWS * problem.rounds, problem.workers)
    least = max(even_share, ceil_div(problem.rounds, MAX_PARTS - 1))
    candidates = range(max(even_share, ceil_div(problem.rounds, MAX_PARTS)), problem.rounds)
    return sorted({least, next((quota for quota in candidates if problem.rounds % quota == 0), least)})


def _time(problem: _Problem, method: Method) -> float:
    tokens, streaming = method.tile_tokens, problem.weight_bytes / DRAM_RATE
    tile_overhead = TILE_START + tokens * EPILOGUE_A_TOKEN

    def round_time(weight_rows: int) -> float:
        loaded = weight_rows * problem.weight_bytes / (problem.weight_rows * problem.rounds) + tokens * UNIT_COLUMNS * 2
        return max(MIN_ROUND, tokens * ROUND_A_TOKEN, loaded / SM_RATE)

    def band_time(weight_rows: int) -> float:
        tiles = (min(weight_rows - first, TILE_WEIGHT_ROWS) for first in range(0, weight_rows, TILE_WEIGHT_ROWS))
        return sum(problem.rounds * round_time(tile) + tile_overhead for tile in tiles)

    if method.quota:
        # Each task starts a multiple of `step` rounds into a tile.
        step = gcd(method.quota, problem.rounds)
        parts = problem.weight_rows // TILE_WEIGHT_ROWS * (1 + (problem.rounds - step) / method.quota)
        most_tiles = ceil_div(problem.rounds - step + method.quota, problem.rounds)
        task = method.quota * round_time(TILE_WEIGHT_ROWS) + most_tiles * tile_overhead
        return max(task, streaming) + SYNC + parts * tokens * TILE_WEIGHT_ROWS * 8 / L2_RATE
    tiles = grid_tiles(problem.rows, tokens, problem.weight_rows, method.granule, problem.workers, problem.segments)
    task = ceil_div(tiles[0].rows, tokens) * band_time(max(tile.columns for tile in tiles))
    task *= ceil_div(len(tiles), problem.workers)
    # Of the methods that wait for the memory bus, the one with the most time to spare catches up best after a sync.
    return max(task, streaming + task / 20)

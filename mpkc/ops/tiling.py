"""Cuts outputs into tiles."""

from mpkc.ir.regions import Region
from mpkc.support.arrays import ceil_div


def row_bands(rows: int, width: int, max_tiles: int) -> list[Region]:
    count = ceil_div(rows, max_tiles)
    return [Region(row, min(count, rows - row), 0, width) for row in range(0, rows, count)]


def split_columns(width: int, granule: int, max_tiles: int) -> list[tuple[int, int]]:
    """Returns (first, count) of up to `max_tiles` even tiles, using the fewest that minimise the largest one."""
    granules = ceil_div(width, granule)
    count = ceil_div(granules, ceil_div(granules, max_tiles))
    edges = [min(granules * i // count * granule, width) for i in range(count + 1)]
    return [(edges[i], edges[i + 1] - edges[i]) for i in range(count)]

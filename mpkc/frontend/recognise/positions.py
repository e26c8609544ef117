"""What an attention does with positions: its rotary table and its window. A trace shows only a part of each."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from mpkc.errors import UnsupportedError
from mpkc.frontend.recognise.heads import Window
from mpkc.ir.operator import Operator
from mpkc.ir.values import Activation, Array, Constant, Weight
from mpkc.ops.attention import Attention


@dataclass(frozen=True)
class Sighting:
    table: Array  # the rows of the trace's new tokens
    reach: int  # 0 if the trace shows no window


class Survey:
    """Joins what the traces found, which must agree."""

    def __init__(self, context: int) -> None:
        self.context = context
        self.traced: list[Window] = []
        self.parts: dict[Activation, list[Weight]] = defaultdict(list)
        self.reaches: dict[Activation, list[int]] = defaultdict(list)
        self.tables: dict[tuple[Weight, ...], Constant] = {}

    def add(self, traced: Window, sightings: Mapping[Activation, Sighting]) -> None:
        self.traced.append(traced)
        distinct: dict[Weight, Weight] = {}
        for output, sighting in sightings.items():
            part = Weight.derive("rotary", sighting.table)
            self.parts[output].append(distinct.setdefault(part, part))
            self.reaches[output].append(sighting.reach)

    def complete(self, operator: Operator) -> Operator:
        if not isinstance(operator, Attention):
            return operator
        table = self._table(operator) if operator.pairing.dims else None
        return replace(operator, table=table, window=self._window(operator))

    def _window(self, attention: Attention) -> int:
        reaches = self.reaches[attention.output]
        window = min(filter(None, reaches), default=0)
        for traced, reach in zip(self.traced, reaches, strict=True):
            length = traced.past + traced.new
            if window and (reach or length) != min(window, length):
                raise UnsupportedError(
                    f"the attention at {attention.name} is not supported: its window changes with the length, as it "
                    f"sees {window} positions at one, and {reach or length} at a length of {length}"
                )
        return window

    def _table(self, attention: Attention) -> Constant:
        parts = tuple(self.parts[attention.output])
        if parts not in self.tables:
            table = np.full((self.context, parts[0].shape[1]), np.nan, np.float32)
            for traced, part in zip(self.traced, parts, strict=True):
                rows = part.read()[: self.context - traced.past]
                own = table[traced.past : traced.past + len(rows)]
                if np.any(np.abs(own - rows) > 1e-5):
                    raise UnsupportedError(
                        f"the attention at {attention.name} is not supported: its rotary angles change with the total "
                        "length, as those of LongRoPE do; a --max-context below that threshold works"
                    )
                own[:] = rows
            self.tables[parts] = Constant.of("table", Weight.derive("rotary", table))
        return self.tables[parts]

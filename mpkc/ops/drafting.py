"""Defines the operators that only a model with a drafter has."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from mpkc._runtime import KV_PAGE_POSITIONS, MAX_PREFILL_TOKENS
from mpkc.ir.drafting import DRAFTER_MODEL
from mpkc.ir.operator import NamedOperands, Operator, Settings, StateAccess, Values
from mpkc.ir.regions import Region
from mpkc.ir.values import Activation, Cache, Constant, Layout, row_stride
from mpkc.ops.generated import THREADS
from mpkc.ops.prefill_rows import row_tiles
from mpkc.support.arrays import Array, ceil_div

PIECE_BYTES = 16
MIN_SLICE_TOKENS, MAX_SLICES = 512, 128


def no_result(name: str) -> Activation:
    return Activation(name, 1, element="none", model=DRAFTER_MODEL)


@dataclass(frozen=True)
class _Unevaluated(Operator):
    """Its work has no counterpart in the evaluation of one sequence."""

    @property
    def layout(self) -> Layout | None:
        return None

    def evaluate(self, values: Values, feeds: Mapping[str, Array]) -> Array:
        return np.empty(0)


@dataclass(frozen=True)
class FeatureSettings(Settings):
    width: int
    in_panels: bool
    is_drafters: bool


@dataclass(frozen=True)
class _FeatureOperator(_Unevaluated):
    header = "drafting/features"

    is_prefill: bool = field(default=False, kw_only=True)
    is_drafters: bool = field(default=False, kw_only=True)  # The drafter stores its own output.

    @property
    def features(self) -> Activation:
        return self.output

    @property
    def layout(self) -> Layout | None:
        return "panels" if self.is_prefill else "row_major"

    @property
    def cache(self) -> Cache:
        return Cache("features", KV_PAGE_POSITIONS * row_stride(self.features.width) * 2, DRAFTER_MODEL, 0)

    def named_operands(self) -> NamedOperands:
        return {"cache": self.cache, "activation": self.features}

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return [Region(first, count, 0, self.output.width) for first, count in row_tiles(rows, workers)]

    def settings(self, rows: int, workers: int) -> Settings:
        return FeatureSettings(self.features.width, self.is_prefill, self.is_drafters)

    def fault(self) -> str | None:
        return "its features are not in 16 bits" if self.is_prefill and self.features.element != "model" else None


@dataclass(frozen=True)
class StoreFeatures(_FeatureOperator):
    kernel = "StoreFeatures"

    input: Activation

    @property
    def features(self) -> Activation:
        return self.input

    def state_accesses(self, tile: Region) -> list[StateAccess]:
        return [StateAccess(self.cache, tile, writes=True)]


@dataclass(frozen=True)
class LoadFeatures(_FeatureOperator):
    kernel = "LoadFeatures"

    def state_accesses(self, tile: Region) -> list[StateAccess]:
        return [StateAccess(self.cache, Region(-1, 1 + MAX_PREFILL_TOKENS, 0, 1), writes=False)]


@dataclass(frozen=True)
class Discard(_Unevaluated):
    """Ends a graph at an attention of which only the new keys and values are wanted."""

    kernel = "Discard"
    header = "rowwise/elementwise"

    input: Activation

    def named_operands(self) -> NamedOperands:
        return {"input": self.input}

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return [Region(0, rows, 0, 1)]

    def settings(self, rows: int, workers: int) -> Settings:
        return Settings()


@dataclass(frozen=True)
class ProposalSettings(Settings):
    slices: int
    branches: int  # No node has more children.
    # If a step drafts a whole block, this row of it proposes the first level. Otherwise it is -1.
    first_block_row: int

    @staticmethod
    def of(tokens: int, branches: int, first_block_row: int) -> "ProposalSettings":
        return ProposalSettings(min(ceil_div(tokens, MIN_SLICE_TOKENS), MAX_SLICES), branches, first_block_row)


@dataclass(frozen=True)
class CandidateSettings(Settings):
    proposal: ProposalSettings
    width: int
    tokens: int
    has_token_ids: bool


@dataclass(frozen=True)
class DraftCandidates(_Unevaluated):
    """Finds the best tokens in each slice of the first `tokens` logits. A candidate takes two columns of the output."""

    kernel = "DraftCandidates"
    header = "drafting/propose"

    logits: Activation
    tokens: int
    token_ids: Constant | None  # A drafter with a smaller vocabulary has the target's id for each of its own.
    proposal: ProposalSettings

    def named_operands(self) -> NamedOperands:
        return {"logits": self.logits, "output": self.output, "token_ids": self.token_ids}

    def tiles(self, rows: int, workers: int) -> list[Region]:
        width = 2 * self.proposal.branches
        return [Region(0, rows, first, width) for first in range(0, self.output.width, width)]

    def settings(self, rows: int, workers: int) -> Settings:
        return CandidateSettings(self.proposal, self.logits.width, self.tokens, self.token_ids is not None)

    def fault(self) -> str | None:
        return None if self.logits.element == "fp32" else "its logits are not float32"


@dataclass(frozen=True)
class Propose(_Unevaluated):
    kernel = "Propose"
    header = "drafting/propose"

    candidates: Activation
    proposal: ProposalSettings

    def named_operands(self) -> NamedOperands:
        return {"candidates": self.candidates}

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return [Region(0, rows, 0, 1)]

    def settings(self, rows: int, workers: int) -> Settings:
        return self.proposal


@dataclass(frozen=True)
class MoveSettings(Settings):
    heads: int
    head_pieces: int
    in_tiles: bool  # The cache has the layout of kv_cache.cuh, and otherwise a row for each position.


@dataclass(frozen=True)
class MoveKv(_Unevaluated):
    """A tile's columns count the pieces of one position."""

    kernel = "MoveKv"
    header = "drafting/move_kv"

    cache: Cache
    heads: int
    in_tiles: bool

    @property
    def _pieces(self) -> int:
        return self.cache.page_bytes // KV_PAGE_POSITIONS // PIECE_BYTES

    def named_operands(self) -> NamedOperands:
        return {"cache": self.cache}

    def tiles(self, rows: int, workers: int) -> list[Region]:
        return [Region(0, rows, first, min(THREADS, self._pieces - first)) for first in range(0, self._pieces, THREADS)]

    def state_accesses(self, tile: Region) -> list[StateAccess]:
        return [StateAccess(self.cache, tile, writes=True)]

    def settings(self, rows: int, workers: int) -> Settings:
        return MoveSettings(self.heads, self._pieces // self.heads, self.in_tiles)

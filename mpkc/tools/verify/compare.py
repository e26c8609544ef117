"""Records one run of a compiled model, and measures how far its results are from the reference."""

from dataclasses import dataclass

import numpy as np

from mpkc.ops.tokens import LOGITS_PORT, TOKENS_PORT
from mpkc.runtime.model import Model
from mpkc.support.arrays import Array

TOLERANCES = {"bf16": 0.1, "fp16": 0.02, "fp32": 1e-3}


@dataclass(frozen=True)
class Run:
    name: str
    graph: int  # This indexes the graphs of a general program.
    feeds: dict[str, Array]
    want: dict[str, Array]  # Elements that the exported graph doesn't give are masked.
    token_by_token: bool = False

    def results_of(self, compiled: Model) -> dict[str, Array]:
        if self.token_by_token:
            with compiled.sequence() as sequence:
                rows = [sequence.logits([token]) for token in self.feeds[TOKENS_PORT][0].tolist()]
            return {LOGITS_PORT: np.concatenate(rows)[None]}
        feeds = {name: value.copy() for name, value in self.feeds.items()}
        return compiled.run(feeds) | {name: feeds[name] for name in compiled.changed}


def distance(got: Array, want: Array) -> tuple[float, tuple[int, ...]]:
    """Returns the worst row's relative L2 error, and its index. Unusually small row norms are raised to a floor."""
    if got.size != want.size or not want.size:
        return (0.0 if got.size == want.size else np.inf), ()
    skipped = np.atleast_1d(np.ma.getmaskarray(want))
    is_exact = want.dtype.kind != "f"
    want = np.atleast_1d(np.ma.getdata(want))
    got = got.reshape(want.shape)
    with np.errstate(all="ignore"):
        equal = skipped | (got == want) | (np.isnan(got) & np.isnan(want))
        errors = np.linalg.norm(np.where(equal, 0, np.inf if is_exact else got.astype(float) - want), axis=-1)
        lengths = np.linalg.norm(np.where(np.isfinite(want) & ~skipped, want, 0).astype(float), axis=-1)
        ratios = np.where(errors == 0, 0, errors / np.maximum(lengths, 0.25 * np.sqrt(np.mean(lengths**2))))
    ratios = np.where(np.isnan(ratios), np.inf, ratios)
    return float(ratios.max()), tuple(map(int, np.unravel_index(ratios.argmax(), ratios.shape)))

"""The generated source and the IR text of a few tiny models are those in this folder.

After a change that is meant to alter them, write them anew and review their diff before committing it:

    MPKC_UPDATE_GOLDEN=1 pytest tests/golden
"""

import difflib
import os
import re
from pathlib import Path

import pytest
import torch.nn.functional as F
from models import Decoder, fixed, save_pt2
from sparse_models import block
from torch import nn, zeros

import mpkc

HERE = Path(__file__).parent


def attend(self, x):
    heads = self.project(self.norm(x)).view(1, 6, 2, 16).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(-1, -2) @ heads


CASES = {
    "decoder": (
        lambda: Decoder(width=128, hidden=128, layers=1, head_norm=True),
        {"max_batch": 1, "max_context": 16, "prefill_rows": 128, "weights": "packed"},
    ),
    "moe": (block, {"max_batch": 1}),
    "general": (lambda: fixed(attend, zeros(6, 32), norm=nn.LayerNorm(32), project=nn.Linear(32, 32)), {}),
}


def ir_text(folder):
    """Joins the dumps of the graph passes that changed something, and the schedule of the smallest step."""
    dumps = [(path.stem.partition("-")[2], path.read_text()) for path in sorted(folder.iterdir())]
    parts, last = [], None
    for name, text in dumps:
        if text != last and (name.endswith("select_kernels") or not name.startswith("rows")):
            parts.append(f"# {name}\n{text}")
            last = text
    parts.append(next(f"# {name}\n{text}" for name, text in dumps if name.endswith("schedule")))
    # A derived weight is named by a digest of its values, whose last bits may differ between machines.
    return re.sub(r"\.[0-9a-f]{12}\b", ".DIGEST", "\n".join(parts))


@pytest.mark.parametrize("case", CASES)
def test_the_source_and_the_ir_are_unchanged(case, tmp_path):
    make_model, options = CASES[case]
    common = {"arch": "sm_90a", "dtype": "bf16", "workers": 2, "tuning": "none", "random_weights": True, "build": False}
    folder = mpkc.compile(
        save_pt2(make_model(), tmp_path), tmp_path / "out", dump_ir=tmp_path / "ir", **common, **options
    )
    texts = {f"{case}.cu.txt": (folder / "src/model.cu").read_text(), f"{case}.ir.txt": ir_text(tmp_path / "ir")}
    changes = []
    for name, text in texts.items():
        if os.environ.get("MPKC_UPDATE_GOLDEN") == "1":
            (HERE / name).write_text(text)
        golden = (HERE / name).read_text()
        changes += difflib.unified_diff(golden.splitlines(True), text.splitlines(True), name, "generated")
    if changes:
        pytest.fail(f"{''.join(changes)}\nIf this is intended, run with MPKC_UPDATE_GOLDEN=1.", pytrace=False)

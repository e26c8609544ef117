"""A second import of a Hugging Face folder exports nothing, and gives what a fresh import would."""

import json
import os

import numpy as np
import pytest
from hf_models import make_model

from mpkc.frontend import import_model
from mpkc.frontend.huggingface import graph_cache, importer

FEEDS = {"input_ids": np.arange(9)}


@pytest.fixture
def exports(tmp_path, monkeypatch):
    """Gets an item for each export."""
    calls, export = [], importer._export
    monkeypatch.setenv("MPKC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(graph_cache, "MIN_FILE_AGE_SECONDS", 0)
    monkeypatch.setattr(importer, "_export", lambda model: calls.append(model) or export(model))
    return calls


@pytest.mark.parametrize("family", ["qwen3_moe", "cohere"])
def test_a_cached_graph_is_the_same_and_its_program_is_made_on_demand(family, exports, tmp_path):
    make_model(family, num_hidden_layers=1).save_pretrained(tmp_path)
    first, second = (import_model(str(tmp_path), 16, {}, {}, False) for _ in range(2))
    assert len(exports) == 1
    assert (second.graphs, second.sizes, second.stop_tokens) == (first.graphs, first.sizes, (7,))
    np.testing.assert_array_equal(second.graph.evaluate(FEEDS)["logits"], first.graph.evaluate(FEEDS)["logits"])
    assert second.signature.tokens.name == second.program.inputs[0].name
    assert len(exports) == 2


def test_nothing_stale_or_damaged_is_served(exports, tmp_path):
    def logits(context=16):
        return import_model(str(tmp_path), context, {}, {}, False).graph.evaluate(FEEDS)["logits"]

    # Gemma adds one to its norm weights, so the graph holds values that were computed from the checkpoint.
    model, path = make_model("gemma2", num_hidden_layers=1), tmp_path / "model.safetensors"
    model.save_pretrained(tmp_path)
    before, stat = logits(), path.stat()
    (entry,) = (tmp_path / "cache/graphs").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    np.testing.assert_array_equal(logits(), before)

    norm = model.model.norm.weight.detach().numpy()
    path.write_bytes(path.read_bytes().replace(norm.tobytes(), (norm + 1).tobytes()))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = logits()
    assert not np.allclose(after, before)

    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"final_logit_softcapping": 0.5}))
    assert np.abs(logits()).max() <= 0.5 < np.abs(after).max()
    logits(context=12)
    assert len(exports) == 5

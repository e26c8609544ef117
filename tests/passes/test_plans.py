"""Whole plans: random networks through every pass and the kernel, and the size of a large decoder's plan."""

import random

import pytest
import torch
import torch.nn.functional as F
from hf_models import make_model
from models import TOLERANCE, Decoder, Plain, imported, save_pt2, worst_error
from torch import nn

import mpkc
from mpkc.artifact.summary import summarise
from mpkc.ops.linear import Linear
from mpkc.pipeline import make_plan
from mpkc.target import Target


def random_network(seed):
    """Forks and joins over two widths, so that buffers are reused and tasks have several producers."""
    rng, widths, steps, layers = random.Random(seed), [24, 40], [], {}
    for index in range(rng.randint(8, 16)):
        a = rng.randrange(max(len(widths) - 4, 0), len(widths))
        b = rng.choice([i for i, width in enumerate(widths) if width == widths[a]])
        width = rng.choice([24, 40])
        layer = rng.choice(
            [
                nn.Linear(widths[a], width, rng.random() < 0.5),
                nn.LayerNorm(widths[a]),
                nn.RMSNorm(widths[a], 1e-5),
                None,
            ]
        )
        if layer:
            layers[f"layer{index}"] = layer
        steps.append(
            (
                f"layer{index}",
                a,
                b,
                rng.choice([torch.add, lambda x, y: x * y.sigmoid(), lambda x, y: F.gelu(x) + y.tanh()]),
            )
        )
        widths.append(width if isinstance(layer, nn.Linear) else widths[a])
    used = {value for name, a, b, _ in steps for value in ([a] if name in layers else [a, b])}

    def function(self, *inputs):
        values = list(inputs)
        for name, a, b, join in steps:
            values.append(getattr(self, name)(values[a]) if name in layers else join(values[a], values[b]))
        return [value for index, value in enumerate(values) if index >= 2 and index not in used]

    return Plain(function, 24, 40, **layers)


@pytest.mark.parametrize("seed", range(16))
def test_the_rewritten_graph_means_what_pytorch_does(seed, tmp_path):
    model = random_network(seed)
    inputs = model.example(5)
    graph = make_plan(imported(save_pt2(model, tmp_path)), Target("host", 1 + seed), "bf16", 16).graph
    got = graph.evaluate({port.name: x.numpy() for port, x in zip(graph.ports, inputs, strict=False)})
    assert max(map(worst_error, got.values(), model(*inputs))) < 1e-5


@pytest.mark.parametrize("seed", range(2))
def test_random_networks_run_right_under_any_delays(seed, compile_model, tmp_path):
    model = random_network(seed)
    folder = compile_model(save_pt2(model, tmp_path), tmp_path / "out", dtype="fp16", workers=3 + seed)
    inputs = model.example(37)
    calm, shaken = (mpkc.load(folder, jitter_seed=jitter) for jitter in (0, seed + 1))
    got, again = (ours.run(dict(zip(ours.inputs, inputs, strict=True))) for ours in (calm, shaken))
    assert max(map(worst_error, got.values(), model(*inputs))) < TOLERANCE["fp16"]
    assert all(got[name].tobytes() == again[name].tobytes() for name in got)


@pytest.mark.thorough
def test_a_wide_decoder_needs_few_events_and_no_empty_task(tmp_path):
    model = Decoder(vocabulary=2048, width=1024, hidden=1024, heads=16, kv_heads=8, head_dim=64)
    folder = mpkc.compile(save_pt2(model, tmp_path), tmp_path / "out", arch="sm_90a", max_context=8, build=False)
    for graph in summarise(folder / "graph.bin")["graphs"]:
        # In a decode step, a layer has one event for each KV head, and four more. One row polls instead.
        assert graph["event_count"] == (2 if graph["rows"] == 1 else 2 * (8 + 4) + 3) or graph["rows"] > 16
        assert graph["direct_pairs"] >= 37 * graph["event_count"]
        assert graph["empty_task_count"] == 0


def test_small_linears_of_one_input_run_side_by_side(tmp_path):
    make_model("deepseek_v3", num_hidden_layers=1, first_k_dense_replace=1, kv_lora_rank=128).save_pretrained(tmp_path)
    bucket = make_plan(imported(tmp_path, max_context=16), Target("host", 16), "bf16", 1).buckets[0]
    linears = {number: linear for number, linear in enumerate(bucket.graph.operators) if type(linear) is Linear}
    siblings = [number for number, linear in linears.items() if linear.input == linears[min(linears)].input]
    tasks = zip(bucket.tgraph.tasks, bucket.tgraph.workers, strict=True)
    workers = [worker for task, worker in tasks if task.operator in siblings]
    assert len(siblings) > 1
    assert len(set(workers)) == len(workers)

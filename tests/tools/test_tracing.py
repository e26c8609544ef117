"""The trace of a step. Its times are checked for their order, never for their size."""

import json
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
from commands import fail, succeed
from models import random_tokens

import mpkc
from mpkc.artifact.summary import summarise
from mpkc.errors import InputError
from mpkc.tools.profile import Trace


@pytest.mark.parametrize(("options", "graph"), [([], 0), (["--batch", 3], 2), (["--prefill"], 3)])
def test_bench_writes_every_task_on_its_workers_tracks(options, graph, decoder_folder, tmp_path):
    command = "bench", decoder_folder, "--context", 12, "--steps", 4, "--repeats", 1, "--trace", tmp_path / "t.json"
    report = json.loads(succeed(*command, *options, "--json"))["trace"]
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    tracks = defaultdict(list)
    for event in (entry for entry in events if entry["ph"] == "X"):
        tracks[event["pid"], event["tid"]].append(event)
    names = {(entry["pid"], entry["tid"]): entry["args"]["name"] for entry in events if entry["name"] == "thread_name"}
    assert {names[track] for track in tracks} == {"load", "wait", "compute"}
    for spans in tracks.values():
        spans.sort(key=lambda entry: (entry["ts"], entry["dur"]))
        assert all(0 <= a["ts"] <= a["ts"] + a["dur"] <= b["ts"] + 0.002 for a, b in pairwise(spans))

    tasks = summarise(decoder_folder / "graph.bin", full=True)["graphs"][graph]["tasks"]
    computed = sorted((entry["args"]["task"], entry["pid"] - 1) for entry in events if entry.get("cat") == "compute")
    assert [worker for _, worker in computed] == [task["worker"] for task in tasks]
    parts = [row[key] for row in report["operators"] for key in ("path_hand_over_us", "path_compute_us")]
    assert min(parts) >= 0
    assert sum(parts) == pytest.approx(report["step_us"])
    assert "critical path" in succeed(*command, *options)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_trace_changes_no_bit_and_its_path_runs_through_the_model(batch, decoder_folder):
    ours, inputs = mpkc.load(decoder_folder, step_rows=1), {"input_ids": random_tokens(batch, 6)}
    with pytest.raises(InputError, match="no trace"):
        Trace(ours)
    want, results = ours.run(inputs)["logits"], []
    trace = Trace.of(ours, lambda: results.append(ours.run(inputs)["logits"]), 3)
    assert np.array_equal(results[0], want)
    path = trace.critical_path()
    assert path[0].label.startswith("embed")
    assert sum(task.label.startswith("attention") for task in path) == 2
    assert path[-1].ended == max(task.ended for task in trace.tasks)


def test_a_trace_that_cannot_be_written_says_so(decoder_folder, tmp_path):
    assert "No such file" in fail("bench", decoder_folder, "--context", 4, "--trace", tmp_path / "missing/t.json")

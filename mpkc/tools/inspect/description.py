"""Joins a graph.bin with the compiler's report, where that lies beside it."""

import json
import logging
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mpkc import _runtime
from mpkc.artifact.summary import graphs_of, summarise_blob, texts_at
from mpkc.codegen.report import REPORT
from mpkc.support.arrays import Array
from mpkc.target import ARCHITECTURES

log = logging.getLogger("mpkc")


@dataclass(frozen=True)
class Node:
    """Describes an operator of one tGraph."""

    name: str
    kind: str
    task_count: int
    inputs: tuple[int, ...]
    traits: str = ""
    not_fused: str = ""  # This gives the reason, if there is one.
    ir: str = ""


@dataclass(frozen=True)
class Step:
    """Describes one tGraph."""

    nodes: tuple[Node, ...]  # The last node may stand for the empty tasks.
    tasks: Array  # Their `operator_index` is an index into `nodes`.
    events: Array


@dataclass(frozen=True)
class Description:
    summary: dict[str, Any]
    steps: tuple[Step, ...]


def describe(path: Path, full: bool = False, terabytes_a_second: float | None = None) -> Description:
    blob = _runtime.read_blob(str(path))
    names, kinds = (texts_at(blob, blob["operators"][field]) for field in ("name", "kind"))
    steps = tuple(_step(tasks, events, names, kinds) for _, tasks, events in graphs_of(blob))
    description = Description(summarise_blob(blob, full), steps)
    try:
        description = _with_report(description, json.loads(path.with_name(REPORT).read_bytes()))
    except FileNotFoundError:
        pass
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        log.warning("%s is left out, because it is damaged or of another build: %s", path.with_name(REPORT), error)

    summary = description.summary
    architecture = ARCHITECTURES.get(summary["arch"], ARCHITECTURES["sm_90a"])
    rate, streamed = terabytes_a_second or architecture.terabytes_a_second, summary["weight_bytes_a_step"]
    streamed += summary.get("expert_bytes_a_row", 0)
    summary["bandwidth_floor"] = {
        "card": None if terabytes_a_second else architecture.card,
        "terabytes_a_second": rate,
        "bytes": streamed,
        "ms": streamed / rate / 1e9,
        "ms_for_1000_positions": summary["kv_bytes_a_position"] / rate / 1e6,
    }
    alike = defaultdict(list)
    for node in description.steps[0].nodes:
        alike[node.kind, node.traits, node.not_fused].append(node.name)
    summary["recognised"] = [
        {"count": len(group), "first": group[0], "kind": kind, "traits": traits, "not_fused": reason}
        for (kind, traits, reason), group in alike.items()
        if kind != "empty"
    ]
    return description


def _step(records: Array, events: Array, names: list[str], kinds: list[str]) -> Step:
    """Without the report, an operator's inputs are those whose events it waits for."""
    tasks = records.copy()
    numbers, tasks["operator_index"], counts = np.unique(
        records["operator_index"], return_inverse=True, return_counts=True
    )
    links = set(tasks[["operator_index", "wait_event", "trigger_event"]].tolist())
    producers: defaultdict[int, set[int]] = defaultdict(set)
    inputs: defaultdict[int, set[int]] = defaultdict(set)
    for node, _, trigger in links:
        producers[trigger].add(node)
    for node, wait, _ in links:
        inputs[node] |= {producer for producer in producers[wait] if producer < node and wait != _runtime.NONE}
    nodes = (
        Node(names[number], kinds[number], int(counts[node]), tuple(sorted(inputs[node])))
        for node, number in enumerate(numbers)
    )
    return Step(tuple(nodes), tasks, events)


def _with_report(description: Description, report: dict[str, Any]) -> Description:
    if report["build_id"] != description.summary["build_id"]:
        raise ValueError("its build id differs")
    steps, graphs = [], []
    for step, graph, told in zip(description.steps, description.summary["graphs"], report["graphs"], strict=True):
        count = len(step.nodes) - bool(graph["empty_task_count"])
        nodes = [
            replace(
                node,
                inputs=tuple(range(place)[index] for index in entry["inputs"]),  # Inputs must be earlier nodes.
                traits=str(entry["traits"]),
                not_fused=str(entry["not_fused"]),
                ir=str(entry["ir"]),
            )
            for place, (node, entry) in enumerate(zip(step.nodes[:count], told["operators"], strict=True))
        ]
        steps.append(replace(step, nodes=(*nodes, *(replace(extra, inputs=()) for extra in step.nodes[count:]))))
        passes = [
            {"name": str(record["name"]), "tasks": int(record["tasks"]), "events": int(record["events"])}
            for record in told["passes"]
        ]
        graphs.append(graph | {"passes": passes})
    summary = description.summary | {
        "graphs": graphs,
        "notes": [str(note) for note in report["notes"]],
        "rewrites": {name: int(count) for name, count in report["rewrites"].items()},
        "expert_bytes_a_row": int(float(report["expert_bytes_a_row"])),
    }
    return Description(summary, tuple(steps))

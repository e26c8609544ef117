"""Writes report.json: what the compiler did and why, which graph.bin doesn't tell. Only `mpkc inspect` reads it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mpkc.ir.graph import Graph
from mpkc.ir.operator import Operator
from mpkc.ir.plan import Bucket, Plan
from mpkc.ir.values import Activation
from mpkc.ops.elementwise import Elementwise
from mpkc.ops.experts import ExpertLinear
from mpkc.ops.generated import Generated
from mpkc.ops.norm import Norm
from mpkc.ops.prefill_rows import PrefillOperator
from mpkc.passes.graph import fuse_formulas, fuse_norms

REPORT = "report.json"
MAX_TEXT = 2000  # An operator's IR is cut to this many characters.


def write_report(folder: Path, plan: Plan, build_id: str, notes: Sequence[str]) -> None:
    experts = [linear for linear in plan.graph.operators if isinstance(linear, ExpertLinear)]
    report = {
        "build_id": build_id,
        "notes": [*notes, *plan.notes],
        "rewrites": dict(plan.rewrites),
        "expert_bytes_a_row": sum(
            linear.streamed.size_in_bytes * linear.router.chosen // linear.router.experts for linear in experts
        ),
        "graphs": [
            {"passes": [stage._asdict() for stage in bucket.stages], "operators": _operators(bucket)}
            for bucket in plan.buckets
        ],
    }
    (folder / REPORT).write_text(json.dumps(report) + "\n")


def _operators(bucket: Bucket) -> list[dict[str, Any]]:
    operators, users = bucket.graph.operators, bucket.graph.users()
    places = {value: place for place, operator in enumerate(operators) for value in operator.outputs()}
    entries = []
    for place, operator in enumerate(operators):
        inputs = list(dict.fromkeys(places[value] for value in operator.inputs() if places.get(value, place) < place))
        entries.append(
            {
                "traits": ", ".join(operator.traits()),
                "not_fused": _obstacle(operator, users, [operators[producer] for producer in inputs], bucket.graph)
                or "",
                "ir": str(operator)[:MAX_TEXT],
                "inputs": inputs,
            }
        )
    return entries


def _obstacle(
    operator: Operator, users: Mapping[Activation, list[Operator]], producers: list[Operator], graph: Graph
) -> str | None:
    """Says why a norm or elementwise operator has tasks of its own instead of being fused."""
    if isinstance(operator, Norm):
        if isinstance(operator, PrefillOperator):
            return "no matmul can carry it, and with many rows each tile of a linear would compute it again"
        return fuse_norms.obstacle(operator, users[operator.output], graph)
    if isinstance(operator, Elementwise):
        return fuse_formulas.obstacle(operator, users, producers)
    if not isinstance(operator, Generated):
        return None
    if graph.dtype == "fp32":
        return "the fused tasks hold 16-bit elements alone"
    if operator.output.port:
        return "it stores a result in the caller's tensor"
    if len(users[operator.output]) > 1:
        return "no fused task does this, and several operators read its result"
    return "no fused task does this, and the operator that follows needs its result in memory"

import json
from pathlib import Path
from typing import Any

import click

from mpkc.cli.common import PATH, json_option
from mpkc.errors import InputError
from mpkc.summary import summarise

COLUMNS = {
    "rows": "rows",
    "tasks": "task_count",
    "empty": "empty_task_count",
    "just in time": "jit_task_count",
    "events": "event_count",
    "before fusion": "events_before_fusion",
}


@click.command()
@click.argument("path", metavar="graph.bin", type=PATH)
@json_option
@click.option("--full", is_flag=True, help="With --json, list every task and event.")
def inspect(path: Path, as_json: bool, full: bool) -> None:
    """Describe a graph.bin, or that of an output folder."""
    if full and not as_json:
        raise InputError("--full goes with --json")
    summary = summarise(path / "graph.bin" if path.is_dir() else path, full)
    click.echo(json.dumps(summary) if as_json else _text(summary))


def _text(summary: dict[str, Any]) -> str:
    facts = {
        "build": "{build_id}, format {format_version}".format_map(summary),
        "target": "{arch}, {dtype}, {workers} workers".format_map(summary),
        "operators": ", ".join(f"{count} {kind}" for kind, count in summary["operators"].items()),
        "weights": f"{summary['weight_bytes'] / 1e6:,.1f} MB, {summary['weight_bytes_a_step'] / 1e6:,.1f} MB a step",
    }
    if summary["packed_bytes"]:
        facts["packed"] = f"{summary['packed_bytes'] / 1e6:,.1f} MB of the weights"
    if summary["polled_buffers"]:
        facts["polled"] = f"{summary['polled_buffers']:,} values in a step of one row"
    if summary["ranks"] > 1:
        facts["ranks"] = f"{summary['ranks']}; all figures are those of one"
    if summary["expert_bytes"]:
        facts["weights"] += f" and those chosen from {summary['expert_bytes'] / 1e6:,.1f} MB of experts"
    if summary["is_decoder"]:
        facts["decoder"] = "vocabulary {vocabulary:,}, context {max_context:,}".format_map(summary)
        facts["KV cache"] = f"{summary['kv_bytes_a_position']:,} bytes a position"
    lines = [f"{name:11}{fact}" for name, fact in facts.items()]
    lines += ["", "".join(f"{title:>15}" for title in COLUMNS)]
    lines += ["".join(f"{graph[key]:15,}" for key in COLUMNS.values()) for graph in summary["graphs"]]
    for number, graph in enumerate(summary["graphs"], 1):
        shapes = ", ".join(f"{name} {shape}" for name, shape in graph.get("shapes", {}).items())
        lines += [f"\ngraph {number:<5}{shapes}"] if shapes else []
    return "\n".join(lines)

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from mpkc import api
from mpkc.cli.common import PATH, json_option, read_arrays
from mpkc.cli.progress import clear_progress


@click.command()
@click.argument("folder", metavar="DIR", type=PATH)
@click.argument("model")
@click.option("--inputs", metavar="IN.npz", type=PATH, help="Arrays as for run.  [default: random ones]")
@click.option(
    "--tolerance", type=float, help="For a row's relative error.  [default: 0.1 in bf16, 0.02 in fp16, else 0.001]"
)
@click.option("--seed", default=0, help="Of the random inputs.")
@click.option("--device", default=0, help="The GPU's index.")
@json_option
def verify(folder: Path, model: str, inputs: Path | None, as_json: bool, **options: Any) -> None:
    """Compare a compiled model with NumPy's evaluation of MODEL, and say where they part."""
    report = api.verify(folder, model, inputs=read_arrays(inputs) if inputs else None, **options)
    clear_progress()
    if as_json:
        rows = [
            asdict(comparison) | {"error": comparison.error if math.isfinite(comparison.error) else None}
            for comparison in report.comparisons
        ]
        click.echo(json.dumps(asdict(report) | {"comparisons": rows}))
    for comparison in () if as_json else report.comparisons:
        verdict = "ok  " if comparison.error <= report.tolerance else "FAIL"
        click.echo(
            f"{verdict}  {comparison.output} for {comparison.run}: "
            f"worst row error {comparison.error:.2g}, at {list(comparison.place)}"
        )
    if report.parting:
        raise click.ClickException(f"they differ by more than {report.tolerance:g}, and part {report.parting}")

import zipfile
from pathlib import Path
from typing import Any

import click
import numpy as np

from mpkc.cli.common import PATH, load_options, loaded, read_arrays, whole_file
from mpkc.support.arrays import Array


@click.command()
@click.option("--inputs", required=True, metavar="IN.npz", type=PATH, help="Arrays named as the graph's inputs.")
@click.option(
    "--outputs", required=True, metavar="OUT.npz", type=PATH, help="Gets the results: float32, int64 or bool."
)
@load_options
def run(folder: Path, inputs: Path, outputs: Path, **options: Any) -> None:
    """Run a compiled model once. A decoder maps input_ids [batch, length] to logits."""
    arrays = read_arrays(inputs)
    with loaded(folder, **options) as model:
        _write_arrays(outputs, model.run(arrays) | {name: arrays[name] for name in model.changed})


def _write_arrays(path: Path, arrays: dict[str, Array]) -> None:
    """numpy.savez would take an array named "file" for its own argument."""
    with whole_file(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)

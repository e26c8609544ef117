"""Builds one candidate, with only the graphs that timing it needs. It is a process of its own, to use another core."""

import sys
from pathlib import Path

from mpkc import _runtime
from mpkc.artifact.folder import read_manifest
from mpkc.codegen.emit import emit
from mpkc.codegen.graph_file import read_graph
from mpkc.codegen.tuning_file import read_choices
from mpkc.errors import MpkcError
from mpkc.ir.choices import Choices
from mpkc.pipeline import Options, plan_steps
from mpkc.target import choose_target


def build(folder: Path, choices: Choices, rows: int, output: Path) -> None:
    manifest = read_manifest(folder)
    target, random = choose_target(manifest["arch"], choices.workers), manifest["random_weights"]
    options = Options(target, manifest["launch"], choices=choices, random_weights=random)
    plan = plan_steps(read_graph(folder), manifest["dtype"], [rows], _runtime.PANEL_ROWS, options)
    emit(plan, output, library=manifest["library"], random_weights=random, weights_from=folder)


if __name__ == "__main__":
    try:
        build(Path(sys.argv[1]), read_choices(Path(sys.argv[2])), int(sys.argv[3]), Path(sys.argv[4]))
    except MpkcError as error:
        sys.exit(str(error))

"""The manual's generated page is current, and its recipes work."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hf_models import make_model
from models import imported, worst_error

from mpkc.frontend.catalogue import page
from mpkc.pipeline import rewrite

DOCS = Path(__file__).parents[2] / "docs"
START, *RECIPES = re.findall(r"```python\n(.*?)```", (DOCS / "exporting.md").read_text(), re.DOTALL)
# Exporters register conflicting handlers, so each gets a process. Forking spares them the imports.
RUNNER = """
import os, sys
NAME, start, *recipes = sys.argv[1:]
import torch, onnxscript
torch.set_num_threads(1)
exec(start)
for number, recipe in enumerate(recipes):
    if not os.fork():
        os.mkdir(str(number)), os.chdir(str(number))
        exec(recipe)
        os._exit(0)
    assert not os.wait()[1], recipe
"""


def test_the_list_of_operators_is_current():
    assert (DOCS / "operators.md").read_text() == page()


@pytest.mark.thorough
def test_every_export_recipe_gives_the_same_function_and_operators(arch, tmp_path):
    if arch != "host":
        pytest.skip("it runs no kernel, and a process that has seen a GPU can't fork")
    model, tokens = make_model("llama"), torch.arange(9)
    model.save_pretrained(tmp_path / "model")
    subprocess.run([sys.executable, "-c", RUNNER, tmp_path / "model", START, *RECIPES], cwd=tmp_path, check=True)
    paths = [path for path in tmp_path.glob("[0-9]/model.*") if path.suffix != ".data"]
    assert len(paths) == len(RECIPES) == 6
    for path in paths:
        graph = rewrite(imported(path, 20))
        assert (
            worst_error(graph.evaluate({"input_ids": tokens.numpy()})["logits"], model(tokens[None]).logits[0]) < 1e-4
        )
        assert [operator.kind for operator in graph.operators] == [
            "embed",
            *["linear", "attention", *["linear"] * 3] * 2,
            "linear",
            "sample",
        ]

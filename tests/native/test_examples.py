"""The CMake projects in examples/, built and installed as a user does it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import output_of, succeed
from models import TOLERANCE, Decoder, is_greedy, save_pt2, sequential, worst_error
from torch import nn

import mpkc

EXAMPLES = Path(__file__).parents[2] / "examples"


def built(example, tmp_path, build_name="the build", **variables):
    build = tmp_path / build_name
    definitions = [f"-D{name}={value}" for name, value in variables.items()]
    output_of("cmake", "-S", EXAMPLES / example, "-B", build, "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror", *definitions)
    output_of("cmake", "--build", build)
    output_of("cmake", "--install", build, "--prefix", tmp_path / "installed")
    return tmp_path / "installed/bin" / example


def test_stream_tokens_from_a_folder_that_has_moved(decoder, decoder_folder, tmp_path):
    folder = shutil.copytree(decoder_folder, tmp_path / "my moved model")
    program = built("stream_tokens", tmp_path, CMAKE_PREFIX_PATH=folder)
    tokens = list(map(int, output_of(program, "5", "6", "7").split()))
    assert len(tokens) == 16
    assert is_greedy(decoder, [5, 6, 7], tokens)
    refused = subprocess.run([program, "1000"], capture_output=True, text=True)
    assert (refused.returncode, refused.stderr) == (1, "the token 1000 is outside the vocabulary of 101\n")


def test_a_plain_graph_on_the_programs_own_buffers(arch, compile_model, tmp_path):
    model, x = sequential(nn.Linear(6, 40), nn.ReLU(), nn.Linear(40, 3)), torch.randn(5, 6)
    folder = compile_model(save_pt2(model, tmp_path), tmp_path / "out", dtype="fp16", max_batch=2)
    program = built("plain_graph", tmp_path, CMAKE_PREFIX_PATH=folder, EMULATED=arch == "host")
    printed = output_of(program, input=" ".join(map(str, x.flatten().tolist())))
    assert worst_error(np.loadtxt(printed.splitlines()), model(x)) < TOLERANCE["fp16"]


@pytest.mark.skipif("TOKENIZERS_SOURCE" not in os.environ, reason="needs the source of pytorch-tokenizers")
def test_complete_text_gives_the_text_that_python_gives(chat_folder, tmp_path):
    folder = shutil.copytree(chat_folder, tmp_path / "model")
    file = json.loads((folder / "tokenizer.json").read_text())
    file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    (folder / "tokenizer.json").write_text(json.dumps(file))
    # The library's own build has warnings, and takes no path with a space.
    variables = {"TOKENIZERS_SOURCE": os.environ["TOKENIZERS_SOURCE"], "CMAKE_CXX_FLAGS": ""}
    program = built("complete_text", tmp_path, "build", CMAKE_PREFIX_PATH=folder, **variables)
    text, model = "The weathers in Zürich, 2027, were otherwise", mpkc.load(folder)
    (tokens,) = model.generate([model.tokenizer.encode(text)], 16, repetition_penalty=1.1)
    printed = subprocess.run([program, text], capture_output=True, check=True).stdout
    assert printed == b"".join(map(model.tokenizer.token_bytes, tokens)) + b"\n"


@pytest.mark.thorough
def test_two_models_in_one_process(arch, decoder, decoder_folder, tmp_path):
    own = Decoder(width=32, layers=1)
    program = built(
        "two_models",
        tmp_path,
        mpkc_DIR=succeed("config", "--cmakedir").strip(),
        MPKC_COMMAND=shutil.which("mpkc") or Path(sys.executable).with_name("mpkc"),
        MODEL=save_pt2(own, tmp_path),
        OPTIONS=f"--arch={arch};--dtype=fp16;--max-batch=1;--max-context=16",
    )
    text = list(map(int, output_of(program, decoder_folder).split()))
    assert len(text) == 11
    for model, start in zip([own, decoder] * 2, range(3, 11, 2), strict=True):
        assert is_greedy(model, text[:start], text[start : start + 2])

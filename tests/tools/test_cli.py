"""The commands, as a user runs them."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from commands import fail, invoke, succeed
from huggingface_hub.utils import are_progress_bars_disabled
from models import TOLERANCE, save_onnx, save_pt2, sequential, worst_error
from torch import nn


def test_an_onnx_file_compiles_and_runs_without_torch(arch, tmp_path):
    model = sequential(nn.Linear(10, 20), nn.GELU(), nn.LayerNorm(20), nn.Linear(20, 5))
    path, (x,) = save_onnx(model, tmp_path, input_names=["x"], output_names=["file"]), model.example(7)
    np.savez(tmp_path / "in.npz", x=x.numpy())
    program = "import sys; sys.modules['torch'] = None; from mpkc.cli import main; main()"
    commands = [
        ["compile", path, "-o", "out", "--arch", arch, "--example-inputs", "in.npz", "--dump-ir", "ir", "--no-build"],
        ["build", "out"],
        ["run", "out", "--inputs", "in.npz", "--outputs", "results"],
    ]
    runs = [
        subprocess.run([sys.executable, "-c", program, *c], cwd=tmp_path, capture_output=True, text=True)
        for c in commands
    ]
    assert [(run.returncode, run.stdout) for run in runs] == [(0, "")] * 3, [run.stderr for run in runs]
    assert "float32, and is compiled as bf16" in runs[0].stderr
    assert worst_error(np.load(tmp_path / "results")["file"], model(x)) < TOLERANCE["bf16"]
    assert [len(run.stderr.splitlines()) for run in runs] == [1, 0, 0]  # a pipe gets no progress
    assert "erf(" in (tmp_path / "ir/00-import.txt").read_text()


def test_a_hub_name_compiles_with_the_options_given(tmp_path, monkeypatch):
    def download(name, allow_patterns, **_):
        assert name == "owner/tiny" and not any("safetensors" in pattern for pattern in allow_patterns)
        assert are_progress_bars_disabled()  # in a pipe
        config = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
        (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1, "vocab_size": 64}))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    options = ["--random-weights", "--weights=packed", "--launch=hybrid", "--name=tiny", "--arch=host", "--no-build"]
    succeed("compile", "owner/tiny", "-o", tmp_path / "out", "--max-batch=2", "--max-context=9", *options)
    summary = json.loads(succeed("inspect", tmp_path / "out", "--json"))
    assert (summary["max_context"], [graph["rows"] for graph in summary["graphs"]]) == (9, [1, 2, 16, 32, 64, 128])
    assert summary["packed_bytes"] == summary["weight_bytes_a_step"] and summary["graphs"][0]["jit_task_count"]
    assert (tmp_path / "out/weights.safetensors").stat().st_size < summary["packed_bytes"] / 10
    assert "libtiny.so" in (tmp_path / "out/cmake/tinyConfig.cmake").read_text()


def test_bench_reports_what_it_ran(decoder_folder):
    result = json.loads(succeed("bench", decoder_folder, "--batch", 2, "--context", 8, "--steps", 4, "--json"))
    assert (result["batch"], result["context"], result["steps"]) == (2, 8.5, 4)
    assert result["tokens_per_second"] == pytest.approx(2000 / result["ms_per_step"])
    assert "ms a step" in succeed("bench", decoder_folder, "--context", 2)
    skewed = json.loads(succeed("bench", decoder_folder, "--batch", 2, "--context", 4, "--longest", 70, "--json"))
    assert skewed["context"] == 38
    prefill = json.loads(succeed("bench", decoder_folder, "--prefill", "--batch", 2, "--context", 80, "--json"))
    assert prefill["tokens_per_second"] == pytest.approx(160_000 / prefill["ms_per_step"])
    assert "to the first token" in succeed("bench", decoder_folder, "--prefill", "--context", 1)
    turn = json.loads(succeed("bench", decoder_folder, "--context", 60, "--append", 20, "--json"))
    assert turn["tokens_per_second"] == pytest.approx(20_000 / turn["ms_per_step"])
    assert "may add up to 80" in fail("bench", decoder_folder, "--context", 60, "--append", 21)
    for mode in ([], ["--prefill"], ["--context", 4, "--append", 3]):
        assert "top_p must be" in fail("bench", decoder_folder, *mode, "--temperature", 1, "--top-k", 5, "--top-p", 2)
    assert "too few" in fail("bench", decoder_folder, "--batch", 4, "--kv-positions", 80)
    assert "--batch must be from 1 to 4" in fail("bench", decoder_folder, "--batch", 5)
    assert "--context must be from 2 to 80" in fail("bench", decoder_folder, "--context", 81)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--arch=sm_70", "choose --arch from sm_80"),
        ("--dtype=fp8", "bf16, fp16 or fp32"),
        ("--max-batch=65", "from 1 to 64"),
        ("--max-context=0", "--max-context must be"),
        ("--workers=0", "--workers must be"),
        ("--launch=soon", "aot, jit or hybrid"),
        ("--prefill-rows=64", "from 128 to 4096"),
        ("--name=../x", "--name may have"),
        ("--dim=3", "NAME=N"),
        ("--example-inputs=absent.npz", "can't read absent.npz"),
    ],
)
def test_a_bad_option_writes_nothing(option, message, decoder_file, tmp_path):
    assert message in fail("compile", decoder_file, "-o", tmp_path / "out", "--no-build", option)
    assert not (tmp_path / "out").exists()


def test_run_names_a_bad_file(decoder_folder, tmp_path):
    inputs, outputs = tmp_path / "in.npz", tmp_path / "out.npz"
    inputs.write_text("text")
    assert "not an .npz file" in fail("run", decoder_folder, "--inputs", inputs, "--outputs", outputs)
    np.savez(inputs, input_ids=[[1]])
    assert "not a compiled model" in fail("run", tmp_path, "--inputs", inputs, "--outputs", outputs)
    assert "can't write" in fail("run", decoder_folder, "--inputs", inputs, "--outputs", tmp_path / "absent/out.npz")
    assert not outputs.exists()


def test_a_terminal_shows_the_steps_and_then_clears_them(decoder_file, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-Pm", "mpkc", "compile", decoder_file, "-o", tmp_path, "--no-build", "--arch=host"]
    command += ["--max-batch=1", "--max-context=8"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # which is how a terminal ends
            while data := os.read(ours, 4096):
                shown += data
        assert (process.stdout.read(), process.wait()) == (b"", 0)
    os.close(ours)
    assert all(step in shown for step in (b"reading", b"ordering", b"writing the weights", b"compiled as bf16"))
    assert shown.endswith(b"\x1b[2K")  # erases the line


def test_a_log_gets_the_steps_on_request_and_hears_of_the_emulator(tmp_path, monkeypatch):
    monkeypatch.setattr("mpkc.target.find_gpu", lambda _: None)
    path = save_pt2(sequential(nn.Linear(8, 8)), tmp_path)
    lines = invoke(
        "--verbose", "compile", path, "-o", tmp_path / "out", "--arch=auto", "--no-build"
    ).stderr.splitlines()
    assert "will run on the CPU emulator" in lines[0]
    assert (lines[1], lines[-1]) == (f"mpkc: reading {path}", "mpkc: writing the weights")


def test_doctor_says_what_is_missing_and_how_to_get_it(tmp_path, monkeypatch):
    findings = {finding["name"]: finding for finding in json.loads(succeed("doctor", "--json"))}
    assert findings["C++ compiler"]["remedy"] is findings["Hugging Face"]["remedy"] is None
    (tmp_path / "file").touch()
    monkeypatch.setenv("CXX", "absent++")
    monkeypatch.setenv("MPKC_CACHE", str(tmp_path / "file/cache"))
    result = invoke("doctor")
    assert result.exit_code == 1
    assert "missing  C++ compiler" in result.stdout and "apt install g++" in result.stdout
    assert "name another folder in MPKC_CACHE" in result.stdout
    assert "without the C++ compiler and the build cache" in result.stderr


def test_config_prints_paths():
    assert Path(succeed("config", "--cmakedir").strip(), "mpkcConfig.cmake").is_file()
    assert Path(succeed("config", "--includedir").strip(), "mpkc.h").is_file()
    assert "either --cmakedir or" in fail("config")

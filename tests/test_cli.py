"""The commands, as a user runs them."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from models import TOLERANCE, save_onnx, sequential, worst_error
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

import mpkc
from mpkc.cli import main


def succeed(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def fail(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "a fault in mpkc" not in result.stderr
    return result.stderr


@pytest.fixture(scope="module")
def chat(arch, decoder_file, decoder_folder, tmp_path_factory):
    """A decoder whose token n is the word "wn", and what it says after "w1 w2"; its third token ends a text."""
    source = tmp_path_factory.mktemp("chat")
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(101)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(source / "tokenizer.json"))
    (tokens,) = mpkc.load(decoder_folder).generate([[1, 2]], 6)
    assert tokens[2] not in tokens[:2]
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokens[2]]}))
    options = ["--arch", arch, "--max-context", 80, "--max-batch", 4, "--dtype", "fp16"]
    assert succeed("compile", shutil.copy(decoder_file, source), "-o", source / "out", *options) == ""
    return source / "out", tokens


def words(tokens):
    return "".join(f" w{token}" for token in tokens)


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
    assert "erf(" in (tmp_path / "ir/00-import.txt").read_text()


def test_generate_continues_a_prompt_to_the_end_of_text(chat):
    folder, tokens = chat
    assert succeed("generate", folder, "--prompt", "w1 w2") == f"w1 w2{words(tokens[:3])}\n"
    assert (
        succeed("generate", folder, "--prompt", "w1 w2", "--ignore-eos", "--max-new-tokens", 6)
        == f"w1 w2{words(tokens)}\n"
    )
    assert succeed("generate", folder, "--prompt", "w1 w2", "--max-new-tokens", 0) == "w1 w2\n"


def test_generate_answers_a_request_file_in_order(chat, tmp_path):
    folder, tokens = chat
    requests = [
        {"tokens": [1, 2], "ignore_eos": True},
        {"prompt": "w1 w2", "temperature": 0, "top_k": 5, "seed": None},
        {"tokens": [1, 2], "stop_tokens": [tokens[0]]},
        {"tokens": [1, 2], "max_new_tokens": 2},
    ]
    (tmp_path / "r.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, requests)), encoding="utf-8")
    printed = succeed("generate", folder, "--requests", tmp_path / "r.jsonl", "--max-new-tokens", 6, "--json")
    wanted = [(6, "length"), (3, "stop"), (1, "stop"), (2, "length")]
    assert [json.loads(line) for line in printed.splitlines()] == [
        {"tokens": tokens[:count], "finish_reason": reason, "text": words(tokens[:count])} for count, reason in wanted
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "line 2: it is not JSON"),
        ("[1]", "line 2: a request must be a JSON object"),
        ("{}", "line 2: a request needs either"),
        ('{"tokens": [1], "max_tokens": 3}', "line 2: the key 'max_tokens' is unknown"),
        ('{"tokens": [1], "max_new_tokens": true}', "line 2: 'max_new_tokens' must be"),
        ('{"tokens": [1], "temperature": 0.7}', "line 2: decoding is greedy"),
        ('{"prompt": "w1"}', "line 2: a text prompt needs"),
        ('{"tokens": [500]}', "request 2: the token 500 is outside"),
    ],
)
def test_a_bad_request_is_named(line, message, decoder_folder, tmp_path):
    (tmp_path / "r.jsonl").write_text(f'{{"tokens": [1]}}\n{line}\n')
    assert message in fail("generate", decoder_folder, "--requests", tmp_path / "r.jsonl")


def test_inspect_lists_tasks_and_events_that_agree(decoder_folder):
    assert "1 embed, 9 linear, 2 attention, 1 sample" in succeed("inspect", decoder_folder)
    summary = json.loads(succeed("inspect", decoder_folder / "graph.bin", "--json", "--full"))
    assert (summary["format_version"], [graph["rows"] for graph in summary["graphs"]]) == (1, [1, 4])
    # Two layers of Q, K, V, O and three MLP matrices, then the head, in padded 16-bit blocks.
    assert summary["weight_bytes_a_step"] == 2 * (2 * (128 * 64 + 48 * 64 + 144 * 64 + 48 * 96) + 104 * 64)
    for graph in summary["graphs"]:
        tasks = graph["tasks"]
        assert (len(tasks), len(graph["events"])) == (graph["task_count"], graph["event_count"])
        for index, event in enumerate(graph["events"]):
            waiting = [i for i, task in enumerate(tasks) if task["wait_event"] == index]
            assert waiting == (
                [] if event["first_task"] is None else [*range(event["first_task"], event["last_task"] + 1)]
            )
            assert event["trigger_count"] == sum(task["trigger_event"] == index for task in tasks)


def test_bench_reports_what_it_ran(decoder_folder):
    result = json.loads(succeed("bench", decoder_folder, "--batch", 2, "--context", 8, "--steps", 4, "--json"))
    assert (result["batch"], result["context"], result["steps"]) == (2, 8.5, 4)
    assert result["tokens_per_second"] == pytest.approx(2000 / result["ms_per_step"])
    assert "ms a step" in succeed("bench", decoder_folder, "--context", 2)
    assert "--batch must be from 1 to 4" in fail("bench", decoder_folder, "--batch", 5)
    assert "--context must be from 2 to 80" in fail("bench", decoder_folder, "--context", 81)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--arch=sm_70", "choose --arch from sm_90a"),
        ("--dtype=fp32", "stores bf16 or fp16"),
        ("--max-batch=17", "from 1 to 16"),
        ("--max-context=0", "--max-context must be"),
        ("--workers=0", "--workers must be"),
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

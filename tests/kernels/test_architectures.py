"""The kernels of other GPUs: they compile, and give the right results where the tests run."""

import json
import re
from pathlib import Path

import pytest
from commands import fail, output_of
from drafters import DFlash, Eagle3
from hf_models import make_model
from machine_code import disassemble, overwritten_wgmma_operands
from models import TOLERANCE, Decoder, is_greedy, random_tokens, save_pt2, worst_error
from quantised_models import FORMATS
from sparse_models import SparseDecoder

import mpkc
from mpkc.codegen import toolchain
from mpkc.target import choose_target

# Its linears take several chunks and passes, and its heads several pages.
LARGE = {"vocabulary": 1024, "width": 2048, "hidden": 1200, "layers": 1, "kv_heads": 1, "head_dim": 128}


@pytest.fixture(scope="module")
def large():
    return Decoder(**LARGE, head_norm=True)


@pytest.fixture(scope="module")
def large_file(large, tmp_path_factory):
    return save_pt2(large, tmp_path_factory.mktemp("exported"))


def config_alone(shape, folder, **fields):
    config = json.loads((Path(__file__).parents[2] / "benchmarks/shapes" / shape / "config.json").read_text())
    (model := folder / "model").mkdir()
    (model / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2} | fields))
    return model


def stack_and_spills(model, target, folder, **options):
    mpkc.compile(model, folder, arch=target, random_weights=True, build=False, **options)
    flags = [toolchain.code_flag(target), "-Isrc/runtime", "-Xptxas=-v", "-cubin"]
    report = output_of(*toolchain.find_compiler(target), *flags, "src/model.cu", cwd=folder)
    assert "setmaxnreg" not in report
    # When ptxas serialises wgmma, it only prints a note, C7510 to C7520.
    assert not re.search(r"C75\d\d|wgmma", report)
    assert target != "sm_90a" or overwritten_wgmma_operands(disassemble(folder / "model.cubin")) == []
    return tuple(map(int, re.search(r"(\d+) bytes stack frame, (\d+) bytes spill st", report).groups()))


@pytest.mark.parametrize(
    ("target", "weights", "max_batch"),
    [
        # sm_86 and sm_89 have the same source.
        *((target, "plain", 1) for target in ("sm_80", "sm_86", "sm_100a", "sm_120a")),
        *(pytest.param(target, "packed", 16, marks=pytest.mark.thorough) for target in ("sm_89", "sm_90a", "sm_120a")),
        *(pytest.param(target, "plain", 1, marks=pytest.mark.thorough) for target in ("sm_90a", "sm_103a", "sm_121a")),
    ],
)
def test_the_kernel_compiles_within_its_registers(target, weights, max_batch, large_file, tmp_path):
    options = {"max_context": 8, "workers": 32, "max_batch": max_batch, "weights": weights}
    assert stack_and_spills(large_file, target, tmp_path, **options) == (0, 0)


@pytest.mark.parametrize(
    ("shape", "target", "max_batch"),
    [
        ("qwen3-0.6b", "sm_90a", 1),
        ("qwen3-30b-a3b", "sm_80", 1),
        *(
            pytest.param(shape, "sm_90a", max_batch, marks=pytest.mark.thorough)
            for shape, max_batch in (("qwen3-8b", 1), ("qwen3-8b", 64), ("qwen3-0.6b", 64))
        ),
        *(
            pytest.param("qwen3-30b-a3b", target, 16, marks=pytest.mark.thorough)
            for target in ("sm_86", "sm_100a", "sm_120a")
        ),
    ],
)
def test_a_model_of_a_real_size_spills_nothing(shape, target, max_batch, tmp_path):
    model = config_alone(shape, tmp_path)
    # By default the small model has both packed and plain matrices.
    options = {"max_context": 8448, "max_batch": max_batch, "tuning": "none"}
    options |= {} if shape == "qwen3-0.6b" else {"weights": "packed"}
    _, spills = stack_and_spills(model, target, tmp_path / "out", **options)
    assert spills == 0


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("awq", "sm_90a"),
        *((name, "sm_90a") for name in ("fp8_block", "ct_int8_packed", "ct_int4_zeros", "ct_nvfp4", "ct_mxfp4")),
        *((name, target) for name in ("awq", "fp8_block") for target in ("sm_86", "sm_120a")),
    ],
)
@pytest.mark.thorough
def test_a_quantised_model_of_a_real_size_spills_no_weights(name, target, tmp_path):
    model = config_alone("qwen3-8b", tmp_path, quantization_config=FORMATS[name].config)
    _, spills = stack_and_spills(model, target, tmp_path / "out", max_context=2048, max_batch=2, tuning="none")
    # With groups of 32 or 64, a pass sets a few addresses aside. A round that held fewer weights would load less ahead.
    assert spills <= (32 if name in ("ct_int8_packed", "ct_int4_zeros", "ct_mxfp4") else 0)


@pytest.mark.parametrize(
    ("family", "target"),
    [
        (family, target)
        for target in ("sm_90a", "sm_86")
        for family in ("qwen3_5_text", "deepseek_v3", "gpt_oss", "llama4_text")
    ],
)
@pytest.mark.thorough(every=8)
def test_states_and_each_form_of_attention_compile(family, target, tmp_path):
    make_model(family, linear_value_head_dim=32).config.save_pretrained(tmp_path)
    options = {"max_context": 8, "workers": 32, "max_batch": 1, "prefill_rows": 128}
    _, spills = stack_and_spills(tmp_path, target, tmp_path / "out", **options)
    # Before Hopper, latent attention has too few registers; see docs/limits.md.
    assert spills <= (80 if (family, target) == ("deepseek_v3", "sm_86") else 0)


@pytest.mark.parametrize(("target", "tree"), [("sm_90a", (2, 2)), ("sm_86", (2, 2)), ("sm_120a", (1, 1))])
@pytest.mark.thorough
def test_a_drafter_compiles_within_the_registers(target, tree, tmp_path):
    (model := make_model("qwen3", num_hidden_layers=4)).config.save_pretrained(tmp_path)
    draft = (DFlash if target == "sm_120a" else Eagle3)(model).save(tmp_path / "drafter")
    options = {"max_context": 64, "workers": 32, "max_batch": 1, "prefill_rows": 128, "draft_tree": tree}
    assert stack_and_spills(tmp_path, target, tmp_path / "out", draft=draft, **options) == (0, 0)


@pytest.mark.parametrize(("design", "weights"), [("sm_86", "packed"), ("sm_80", "plain"), ("sm_120a", "plain")])
@pytest.mark.thorough(every=3)
def test_a_decoder_is_right_with_the_kernel_of(design, weights, arch, large, large_file, tmp_path):
    folder = mpkc.compile(large_file, tmp_path, arch=f"{design}:{arch}", weights=weights, max_context=600)
    decode, prefill = [(1, 3), (2, 2), (11, 2)], [(2, 37)]
    if arch != "host":
        decode, prefill = [(1, 600), (3, 100), (7, 50), (16, 300)], [(1, 600), (5, 333)]
    for step_rows, shapes in ((1, decode), (None, prefill)):
        calm, shaken = (mpkc.load(folder, step_rows=step_rows, fill="nan", jitter_seed=seed) for seed in (0, 1))
        for shape in shapes:
            tokens = random_tokens(*shape)
            logits = calm.run({"input_ids": tokens})["logits"]
            assert worst_error(logits, large.logits(tokens)) < TOLERANCE["bf16"]
            assert arch == "host" or (shaken.run({"input_ids": tokens})["logits"] == logits).all()


@pytest.mark.parametrize(("design", "launch"), [("sm_86", "aot"), ("sm_100a", "hybrid")])
@pytest.mark.thorough
def test_experts_and_long_contexts_are_right_with_the_kernel_of(design, launch, arch, tmp_path):
    model = SparseDecoder()
    options = {"max_context": 400, "max_batch": 2, "dtype": "fp16", "workers": 5, "launch": launch}
    folder = mpkc.compile(save_pt2(model, tmp_path), tmp_path / "out", arch=f"{design}:{arch}", **options)
    ours, (tokens,) = mpkc.load(folder, fill="nan", jitter_seed=1), model.tokens_without_ties(1, 300)
    with ours.sequence() as sequence:
        logits = [*sequence.logits(tokens[:-2]), *sequence.logits(tokens[-2:-1]), *sequence.logits(tokens[-1:])]
    assert worst_error(logits, model.logits([tokens])[0]) < TOLERANCE["fp16"]
    assert all(map(is_greedy, [model] * 2, [[1], [2]], ours.generate([[1], [2]], 2)))


def test_each_gpu_gets_workers_that_it_has(monkeypatch):
    monkeypatch.setattr("mpkc.target.find_gpu", lambda _: None)
    chosen = [choose_target(name, None) for name in ("sm_80", "sm_89", "sm_120", "sm_86:sm_90", "sm_86:host")]
    assert [(target.arch, target.workers, target.compute_capability) for target in chosen] == [
        ("sm_80", 107, 80),
        ("sm_89", 57, 89),
        ("sm_120a", 83, 120),
        ("sm_86:sm_90a", 128, 90),
        ("sm_86:host", 4, 0),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--arch=sm_90a:sm_86"], "sm_86 can't run the kernel of sm_90a"),
        (["--arch=sm_80:sm_120a"], "sm_120a can't run the kernel of sm_80"),
        (["--arch=sm_86:"], "choose --arch from"),
        (["--arch=sm_80", "--launch=hybrid"], "needs sm_90a, sm_100a or sm_103a"),
    ],
)
def test_what_a_gpu_cannot_do_is_refused(options, message, tmp_path):
    assert message in fail("compile", "absent.pt2", "-o", tmp_path, *options)

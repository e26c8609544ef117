"""Each kind of drafter proposes what an independent implementation does, and one that doesn't fit is refused."""

import json
from functools import partial

import pytest
import torch
from commands import fail
from drafters import DFlash, Eagle3, Mtp, SmallDecoder, expected_counts
from hf_models import make_model
from models import random_tokens, save_pt2
from recurrent_models import Lstm
from safetensors.torch import save_file
from text_models import chat_tokenizer, save_tokenizer

import mpkc
from mpkc import Request
from mpkc.errors import MpkcError

CONTEXT = {"max_position_embeddings": 256}
OPTIONS = {"dtype": "fp16", "max_context": 256, "max_batch": 4, "workers": 2}
FULL_ATTENTION = {"layer_types": ["full_attention"], **CONTEXT}
SPECULATORS_FLAGS = {"norm_before_residual": True, "norm_before_fc": True, "fc_norm": True, "norm_output": True}
HEADS = {
    "dflash": ("qwen3", DFlash),
    "eagle3": ("qwen3", partial(Eagle3, draft_vocabulary=90)),
    "dflash of speculators": (
        "llama",
        partial(DFlash, block=20, speculators=True, draft_vocabulary=100, sample_from_anchor=True),
    ),
    "eagle3 with nested taps": ("qwen3_moe", partial(Eagle3, taps=(3, 1, 2), norm_output=False)),
    "eagle3 of speculators": ("llama", partial(Eagle3, speculators=True, taps=(0, 3, 1), **SPECULATORS_FLAGS)),
    "mtp of qwen3.5": ("qwen3_5_text", partial(Mtp, family="qwen3_5_text", **FULL_ATTENTION)),
    "mtp of deepseek": ("deepseek_v3", partial(Mtp, family="deepseek_v3", first_k_dense_replace=0, **CONTEXT)),
    "decoder": ("gemma2", SmallDecoder),
}


def saved(name, folder, **fields):
    """Returns the drafter, and the keywords that compile it with its target."""
    family, make_drafter = HEADS[name]
    layers = 2 if name.startswith(("mtp", "decoder")) else 4
    target = make_model(family, num_hidden_layers=layers, **CONTEXT | fields)
    target.save_pretrained(folder / "target")
    drafter = make_drafter(target)
    draft = drafter.save(folder / ("target" if isinstance(drafter, Mtp) else "drafter"))
    return drafter, {"model": folder / "target", "output": folder / "out", "draft": draft, **OPTIONS}


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.thorough(every=len(HEADS))
def test_proposals_are_those_of_pytorch(name, compile_model, tmp_path):
    """Forced acceptance turns the proposals into the output. The prompts end before, at and after the end of a page."""
    drafter, options = saved(name, tmp_path)
    folder = compile_model(**options)
    depth = mpkc.load(folder).draft_depth
    ours = mpkc.load(folder, forced_tokens=depth + 1, fill="nan", jitter_seed=1)
    prompts = [random_tokens(length) for length in (2, 62, 64, 135)]
    generate = partial(ours.generate, max_new_tokens=1 + 3 * (depth + 1), ignore_eos=True)
    together = prompts[: 64 // (depth + 1)]
    # The longest prompt comes last again, and then finds the drafter's KV in the prefix cache.
    answers = [*generate(together[:3]), *generate(prompts[-1:]), *generate(prompts[-1:])]
    shortfalls = []
    for prompt, tokens in zip([*together[:3], prompts[-1], prompts[-1]], answers, strict=True):
        for first in range(1, len(tokens), depth + 1):
            for count in range(depth):
                logits = drafter.logits(prompt + tokens[:first], tokens[first:][:count])
                shortfalls.append(float(logits.max() - logits[tokens[first + count]]))
    assert max(shortfalls) < 0.02


@pytest.mark.parametrize(
    ("name", "options"),
    [("eagle3", {}), ("dflash", {}), ("mtp of deepseek", {}), ("eagle3", {"tp": 2}), ("dflash", {"launch": "hybrid"})],
)
@pytest.mark.thorough(every=5)
def test_a_tree_accepts_what_pytorch_predicts(name, options, compile_model, tmp_path, monkeypatch):
    """Among so few tokens a random drafter is often right, on any branch."""
    family, make_drafter = HEADS[name]
    keywords = {"eagle3": {"draft_vocabulary": 5}, "mtp of deepseek": {"vocab_size": 6, "eos_token_id": 1}}
    monkeypatch.setitem(HEADS, name, (family, partial(make_drafter, **keywords.get(name, {}))))
    drafter, compiling = saved(name, tmp_path, vocab_size=6, eos_token_id=1)
    branches = (4, 3, 3)
    folder = compile_model(**compiling | options, draft_tree=branches)
    requests = [
        Request(torch.randint(6, (length,)).tolist(), 40, ignore_eos=True, frequency_penalty=2) for length in (3, 50)
    ]
    with mpkc.load(folder, speculate="always", fill="nan", jitter_seed=1) as ours:
        for request in requests:
            tokens = torch.tensor((generation := ours.submit(request)).result())
            logits = drafter.target(torch.tensor([request.tokens + generation.tokens])).logits[0, -41:-1]
            chosen = torch.nn.functional.one_hot(tokens, 6)
            logits -= 2 * (chosen.cumsum(0) - chosen)
            assert (logits.amax(1) - logits[range(40), tokens]).max() < 0.02
            rounds, _, accepted = generation.draft_counts
            assert (rounds, accepted) == expected_counts(drafter, branches, request.tokens, generation.tokens)
            assert accepted > 10


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = make_model("llama", num_hidden_layers=4, **CONTEXT)
    model.save_pretrained(folder := tmp_path_factory.mktemp("target"))
    return model, folder


@pytest.mark.parametrize(
    ("make_drafter", "change", "tensors", "message"),
    [
        (DFlash, {"num_target_layers": 36}, {}, "is for a model with a layer count of 36, and this one has 4"),
        (DFlash, {"hidden_size": 64}, {}, "is for a model with a hidden size of 64, and this one has 40"),
        (DFlash, {"vocab_size": 99}, {}, "is for a model with a vocabulary of 99, and this one has 131"),
        (DFlash, {"dflash_config": {"block_size": 4, "mask_token_id": 1}}, {}, "lacks target_layer_ids"),
        (DFlash, {"dflash_config": {"block_size": "4"}}, {}, "block_size in .* must be of the type int"),
        (DFlash, {}, {"fc.weight": torch.zeros(40, 120)}, r"'fc.weight' is \[40, 120\], and must be \[40, 80\]"),
        (DFlash, {}, {"markov_head.weight": torch.zeros(2)}, "has the tensor 'markov_head.weight'"),
        (Eagle3, {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, {}, r"layers \[1, 2, 9\], and the model has 4"),
        (Eagle3, {}, {"d2t": torch.ones(131, dtype=torch.int64)}, "'d2t' in .* leads outside the 131 tokens"),
        (Eagle3, {"architectures": ["LlamaForCausalLM"], "vocab_size": 9}, {}, "with a vocabulary of 9"),
        (Eagle3, {"architectures": ["EagleLlamaForCausalLM"]}, {}, "a drafter of the kind 'EagleLlamaForCausalLM'"),
        (Eagle3, {"speculators_model_type": "mlp"}, {}, "a drafter of the kind 'mlp'"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(make_drafter, change, tensors, message, target, tmp_path):
    drafter = make_drafter(target[0])
    edit_config(folder := drafter.save(tmp_path / "drafter"), change)
    save_file(drafter.weights | tensors, folder / "model.safetensors")
    with pytest.raises(MpkcError, match=message):
        mpkc.compile(target[1], tmp_path / "out", arch="host", draft=folder, build=False)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--draft-tokens=3"], "need --draft"),
        (["--draft=lookup", "--draft-tokens=64"], "must be from 1 to 63"),
        (["--draft=lookup", "--draft-tree=2,2"], "lookup gives a chain"),
        (["--draft=mtp", "--draft-tree=4,4,4"], "a tree may have 63 tokens, and that of --draft-tree has 84"),
        (["--draft=mtp", "--draft-tree=2;2"], "takes N,N,..."),
        (["--draft=mtp", "--draft-tree=0"], "from 1 to 16"),
        (["--draft=lookup", "--draft-quantize=fp8"], "needs a --draft that has weights"),
        (["--draft=mtp"], "has no multi-token prediction head"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message, target, tmp_path):
    assert message in fail("compile", target[1], "-o", tmp_path, "--arch=host", *options)


def test_a_mistyped_drafter_is_named_before_the_model_is_read(tmp_path):
    (tmp_path / "model.onnx").write_text("This is no model.")
    said = fail("compile", tmp_path / "model.onnx", "-o", tmp_path / "out", "--arch=host", "--draft=./absent")
    assert "--draft takes lookup, mtp or a model, and ./absent doesn't exist" in said


@pytest.mark.parametrize(
    ("family", "fields", "options", "message"),
    [
        ("llama", {"vocab_size": 140}, {}, "has 140 tokens, and the model has 131"),
        ("lfm2", {}, {}, "must be a decoder without a recurrent state"),
        ("gemma2", {}, {"draft_tree": (2,)}, "has a sliding window, so it takes --draft-tokens"),
        ("llama", {}, {"dtype": "fp32"}, "--draft needs --dtype bf16 or fp16"),
    ],
)
@pytest.mark.thorough(every=4)
def test_a_decoder_that_does_not_fit_is_refused(family, fields, options, message, target, tmp_path):
    make_model(family, **CONTEXT | fields).save_pretrained(tmp_path)
    with pytest.raises(MpkcError, match=message):
        mpkc.compile(target[1], tmp_path / "out", arch="host", draft=tmp_path, build=False, **options)


@pytest.mark.thorough
def test_a_recurrence_of_one_token_a_step_takes_no_drafts(tmp_path):
    with pytest.raises(MpkcError, match="takes one at a time"):
        mpkc.compile(save_pt2(Lstm(), tmp_path), tmp_path / "out", arch="host", max_context=64, draft="lookup")


@pytest.mark.thorough
def test_a_decoder_needs_the_tokens_of_the_model_but_not_its_padding(compile_model, tmp_path):
    size = chat_tokenizer().get_vocab_size()
    for name, vocabulary in (("target", size + 90), ("drafter", size)):
        make_model("qwen3", vocab_size=vocabulary, **CONTEXT).save_pretrained(tmp_path / name)
        save_tokenizer(tmp_path / name, chat_tokenizer())
    compile_both = partial(compile_model, tmp_path / "target", tmp_path / "out", draft=tmp_path / "drafter", **OPTIONS)
    folder, prompt = compile_both(), [size + 89, size + 3, 5]
    always, never = (
        mpkc.load(folder, speculate=mode, fill="nan").generate([prompt], 9) for mode in ("always", "never")
    )
    assert always == never

    tokenizer = json.loads((path := tmp_path / "drafter/tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(MpkcError, match=f"another tokenizer than the model: they differ in token {vocabulary['b']}"):
        compile_both()


@pytest.mark.parametrize("name", ["dflash", "eagle3", "mtp of qwen3.5"])
@pytest.mark.thorough
def test_a_drafter_compiles_with_random_weights_and_shares_the_lm_head(name, tmp_path):
    _, options = saved(name, tmp_path)
    folder = mpkc.compile(**options, arch="host", random_weights=True, quantize="fp8", build=False)
    matrices = json.loads((folder / "manifest.json").read_text())["weights"]
    assert "drafter/model.embed_tokens.weight" not in matrices
    assert ("drafter/lm_head.weight" in matrices) == (name == "eagle3")

"""Seeded draws of a family, a weight format, a drafter and the options serve a mixed load as transformers would."""

import copy
import json
import random
from dataclasses import dataclass

import jsonschema
import numpy as np
import pytest
import torch
from drafters import DFlash, Eagle3, Mtp, SmallDecoder
from hf_models import WINDOW, make_model
from quantised_models import FORMATS, SIZES, save_quantised
from text_models import chat_tokenizer, save_tokenizer

import mpkc
from mpkc import Request
from mpkc.errors import UnsupportedError

PAGE, CONTEXT = 64, 320
TOLERANCE = {torch.float16: 0.02, torch.bfloat16: 0.1}  # These are in deviations of a row of logits.
SCHEMA = {"type": "array", "items": {"enum": ["the cat", 1.5, None]}, "minItems": 2, "maxItems": 2}
# At a high temperature the noise decides, which a drafter shares, so even a random one is often right. The bias makes
# n-grams repeat, for `lookup`.
SAMPLING = [{}, {"temperature": 5}, {"temperature": 5, "logit_bias": dict.fromkeys((10, 11), 100)}]
# The quantised formats need every K to be a multiple of 32.
COMMON = SIZES | {"hidden_size": 96, "intermediate_size": 160, "moe_intermediate_size": 64, "num_hidden_layers": 2}
COMMON |= {"vocab_size": chat_tokenizer().get_vocab_size(), "max_position_embeddings": CONTEXT, "eos_token_id": 2}
LONG_WINDOW = {"sliding_window": 70}
LATENT = {"kv_lora_rank": 64, "q_lora_rank": 32}
ALL_GROUPS = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 2, "topk_group": 2}
SHARED_KV = {"num_hidden_layers": 4, "layer_types": WINDOW["layer_types"] * 2, "num_kv_shared_layers": 2}


@dataclass(frozen=True)
class Family:
    name: str
    fields: dict
    takes_trees: bool = True
    mtp_fields: dict | None = None


# Each token takes all experts, because a router that is close to a tie would excuse any error.
FAMILIES = [
    Family("qwen3", {}),
    Family("llama", {"attention_bias": True}),
    Family("gemma2", LONG_WINDOW, takes_trees=False),
    Family("gemma4_text", LONG_WINDOW | SHARED_KV | {"head_dim": 8, "global_head_dim": 16}, takes_trees=False),
    Family("mimo_v2_flash", LONG_WINDOW, takes_trees=False),
    Family("qwen3_moe", {"num_experts": 3}),
    Family("qwen2_moe", {"num_experts": 3, "shared_expert_intermediate_size": 64}),
    Family("gpt_oss", LONG_WINDOW | {"num_local_experts": 2}, takes_trees=False),
    Family("deepseek_v3", LATENT | ALL_GROUPS, mtp_fields={"first_k_dense_replace": 0}),
    Family("lfm2", {}, takes_trees=False),
    Family("nemotron_h", {"time_step_min": 1e-9}, takes_trees=False),
    Family(
        "qwen3_5_text", {"linear_value_head_dim": 16}, takes_trees=False, mtp_fields={"layer_types": ["full_attention"]}
    ),
]


def save_target(family, weights, folder):
    """Returns the reference, which has the values of the stored weights."""
    if weights in FORMATS:
        return save_quantised(folder, weights, family.name, **COMMON | family.fields)
    model = make_model(family.name, **COMMON | family.fields)
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    return model


def save_drafter(kind, family, target, folder):
    """Returns what `--draft` is given."""
    if kind == "mtp":
        fields = {key: value for key, value in COMMON.items() if key != "num_hidden_layers"}
        return Mtp(target, family.name, **fields | family.fields | family.mtp_fields).save(folder)
    if kind == "decoder":
        return SmallDecoder(make_model("llama", **COMMON | {"num_hidden_layers": 1})).save(folder / "drafter")
    if kind == "eagle3":
        return Eagle3(target, speculators=True, taps=(0, 1, 1)).save(folder / "drafter")
    if kind == "dflash":
        return DFlash(target, taps=(1, 0), speculators=True).save(folder / "drafter")
    return kind


def draw_options(rng, family, weights):
    kinds = [None, "lookup", "decoder", "eagle3", "dflash"]
    kinds += ["mtp"] * 3 if family.mtp_fields and weights not in FORMATS else []
    options = {"draft": rng.choice(kinds), "max_batch": rng.choice([1, 2, 4, 32]), "workers": rng.choice([2, 3, 5])}
    options |= rng.choice([{}, {}, {"tp": 2}, {"tp": 2}, {"launch": "hybrid"}, {"hand_over": "tile"}])
    options |= {"dtype": "bf16", "weights": "packed"} if weights == "packed" else {"dtype": "fp16"}
    if options["draft"] not in (None, "lookup"):
        options |= rng.choice([{}, {"draft_quantize": "int4"}])
        options |= {"draft_tree": (2, 2, 1)} if rng.random() < (0.6 if family.takes_trees else 0.1) else {}
    return options


def mixed_load(rng, ours):
    """Yields each prompt with its generation, once that has ended.

    The KV cache is too small for all requests. They share prefixes, some are cancelled, and sequences go back and fork.
    """

    def request(tokens, fields):
        return Request(tokens, rng.choice([14, 14, 80]), logprobs=5, seed=rng.randrange(99), ignore_eos=True, **fields)

    stems, sequences = [[rng.randrange(ours.vocabulary) for _ in range(190)] for _ in "ab"], [ours.sequence()]
    for _ in range(3):
        prompts = [
            rng.choice(stems)[: rng.choice([1, 60, 126, 128, 190])] + stems[0][: rng.randrange(3)] for _ in "abc"
        ]
        running = [(prompt, ours.submit(request(prompt, each))) for prompt, each in zip(prompts, SAMPLING, strict=True)]
        sequence = rng.choice(sequences)
        sequence.rollback(rng.randint(max(len(sequence) - 150, 0), len(sequence)))
        tokens = stems[0][len(sequence) :][: rng.randint(1, 130)]
        running.append((sequence.tokens + tokens, sequence.submit(request(tokens, rng.choice(SAMPLING)))))
        spaces = {token: -30 for token in range(ours.vocabulary) if ours.tokenizer.token_bytes(token).isspace()}
        constrained = ours.submit(Request(prompts[0], 60, logprobs=5, json_schema=SCHEMA, logit_bias=spaces))
        next(iter(cancelled := rng.choice(running)[1]))
        cancelled.cancel()
        for prompt, generation in [*running, (prompts[0], constrained)]:
            generation.result()
            yield prompt, generation
        jsonschema.validate(json.loads(ours.tokenizer.decode(constrained.tokens[:-1])), SCHEMA)
        sequences.append(sequence.fork())
    for sequence in sequences:
        sequence.close()


def assert_right(target, in_16_bits, prompt, generation):
    """A position's limit grows with transformers' own error in 16 bits, because a norm may magnify any rounding."""
    tokens = torch.tensor([prompt + generation.tokens])
    rows, their_rows = (
        model(tokens, use_cache=False).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1).numpy()
        for model in (target, in_16_bits)
    )
    for token, ours, row, theirs in zip(generation.tokens, generation.logprobs, rows, their_rows, strict=True):
        limit = float(TOLERANCE[in_16_bits.dtype] * row.std() + 2 * np.abs(theirs - row).max())
        assert [ours.logprob, *ours.top.values()] == pytest.approx(row[[token, *ours.top]], abs=limit)


@pytest.mark.parametrize("seed", range(72))
@pytest.mark.thorough(every=72)
def test_a_combination_is_right_or_refused_when_compiling(seed, compile_model, tmp_path):
    rng = random.Random(seed)
    family = FAMILIES[(seed + 5) % len(FAMILIES)]
    weights = rng.choice(["plain", "packed", rng.choice(list(FORMATS)), rng.choice(list(FORMATS))])
    options = draw_options(rng, family, weights)
    target = save_target(family, weights, tmp_path)
    save_tokenizer(tmp_path, chat_tokenizer())
    options |= {"draft": save_drafter(options["draft"], family, target, tmp_path), "prefill_rows": 128}
    if "draft_tree" in options and not family.takes_trees:
        with pytest.raises(UnsupportedError, match="takes --draft-tokens in place of --draft-tree"):
            compile_model(tmp_path, tmp_path / "out", **options)
        return
    folder = compile_model(tmp_path, tmp_path / "out", **options)
    speculate = rng.choice(["always", "always", "auto"]) if options["draft"] else "never"
    loading = {"kv_positions": CONTEXT + PAGE, "fill": "nan", "jitter_seed": seed + 1, "deadline": 60}
    in_16_bits = copy.deepcopy(target).to(torch.float16 if options["dtype"] == "fp16" else torch.bfloat16)
    with mpkc.load(folder, speculate=speculate, **loading) as ours:
        for prompt, generation in mixed_load(rng, ours):
            assert_right(target, in_16_bits, prompt, generation)
        ours.generate([[1]], 1)
        totals = ours.statistics()
    assert totals["kv_positions_held"] == 0
    assert totals["accepted_draft_tokens"] or speculate != "always"

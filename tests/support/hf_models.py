"""Tiny transformers decoders, behind the wrapper that users export them with."""

import torch
import transformers
from models import randomise
from torch.export import Dim

SIZES = {"vocab_size": 131, "hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 2, "eos_token_id": 7}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 96}
SCALED = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
FAMILIES = {
    "llama": {"rope_parameters": SCALED | {"original_max_position_embeddings": 32}},
    "gemma2": {"attn_logit_softcapping": 0.2, "final_logit_softcapping": 2.0, "sliding_window": 6},
    "gpt2": {},
    "gpt_neox": {
        "head_dim": 10,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.4},
    },
    "opt": {"ffn_dim": 56, "word_embed_proj_dim": 32, "do_layer_norm_before": False},
    "olmo2": {},
    "cohere": {"use_qk_norm": True},
    "bloom": {},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 24},
    "mixtral": {"num_local_experts": 11, "num_experts_per_tok": 2},
}


def make_model(family, dtype=torch.float32, **overrides):
    config = transformers.AutoConfig.for_model(family, **SIZES | HEADS | FAMILIES.get(family, {}) | overrides)
    attention = "sdpa" if family in ("llama", "qwen3") else "eager"  # the default drops a soft cap
    return randomise(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention))


class Wrapped(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, position_ids, input_ids, attention_mask, past):
        cache = transformers.DynamicCache()
        for layer in range(2):
            cache.update(past[layer], past[layer + 2], layer)
        logits = self.model(input_ids, attention_mask, position_ids, cache).logits
        return *(layer.keys for layer in cache.layers), *(layer.values for layer in cache.layers), logits

    def example(self):
        past = [torch.zeros(2, 2, 4, 32, dtype=self.model.dtype) for _ in range(4)]
        return torch.arange(4, 7).repeat(2, 1), torch.full((2, 3), 9), torch.ones(2, 7, dtype=torch.int64), past

    def free_sizes(self):
        return *[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] * 3, [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}] * 4


def save_torchscript_onnx(model, folder):
    """Its inputs' names say nothing of their roles."""
    axes = {name: [0, 1] for name in "abc"} | {name: [0, 2] for name in "defg"}
    torch.onnx.export(
        model, model.example(), folder / "model.onnx", input_names=list(axes), dynamic_axes=axes, dynamo=False
    )
    return folder / "model.onnx"


class WithoutCache(Wrapped):
    def forward(self, input_ids):
        return self.model(input_ids, use_cache=False).logits

    def example(self):
        return (torch.full((1, 20), 9),)

    def free_sizes(self):
        return None

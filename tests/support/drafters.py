"""Drafters with random weights, saved as their authors save them, each with a plain PyTorch version of its proposals.

`logits(known, path)` gives a drafter's logits, over the target's tokens, for the token after the drafts of `path`. The
last of the `known` tokens is the anchor.
"""

import copy
import json

import torch
import torch.nn.functional as F
from hf_models import make_model
from safetensors.torch import load_file, save_file

HEADS, KV_HEADS, HEAD_DIM, MLP, THETA = 4, 2, 16, 48, 500.0


def hidden_states(target, tokens):
    """Returns the residual stream before each layer, and then the output of the final norm."""
    return [
        state[0] for state in target(torch.tensor([tokens]), output_hidden_states=True, use_cache=False).hidden_states
    ]


def random_weights(shapes):
    def drawn(shape):
        return torch.randn(shape) * shape[-1] ** -0.5 if len(shape) > 1 else 1 + 0.25 * torch.randn(shape)

    return {f"{name}.weight": drawn(shape) for name, shape in shapes.items()}


def layer_shapes(prefix, width, input_width):
    shapes = {"input_layernorm": (width,), "post_attention_layernorm": (width,), "mlp.down_proj": (width, MLP)}
    shapes |= {
        "mlp.gate_proj": (MLP, width),
        "mlp.up_proj": (MLP, width),
        "self_attn.o_proj": (width, HEADS * HEAD_DIM),
    }
    for part, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
        shapes[f"self_attn.{part}_proj"] = (heads * HEAD_DIM, input_width)
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


class Head:
    """Subclasses have `weights`, and a `config` in either format."""

    def __init__(self, target, draft_vocabulary):
        self.target, self.width, self.vocabulary = target, target.config.hidden_size, target.config.vocab_size
        self.weights, self.token_ids = {}, torch.arange(self.vocabulary)
        if draft_vocabulary:
            self.token_ids = torch.randperm(self.vocabulary)[:draft_vocabulary].sort().values
            self.weights |= random_weights({"lm_head": (draft_vocabulary, self.width)})
            self.weights["d2t"] = self.token_ids - torch.arange(draft_vocabulary)
            self.weights["t2d"] = torch.isin(torch.arange(self.vocabulary), self.token_ids)

    def layer_config(self, model_type, layers):
        sizes = {
            "hidden_size": self.width,
            "intermediate_size": MLP,
            "vocab_size": self.vocabulary,
            "head_dim": HEAD_DIM,
        }
        sizes |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "num_hidden_layers": layers}
        return sizes | {
            "model_type": model_type,
            "rope_theta": THETA,
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 32,
        }

    def save(self, folder):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config))
        save_file(self.weights, folder / "model.safetensors")
        return folder

    def norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], 1e-5)

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T

    def embed(self, tokens):
        return self.weights.get("embed_tokens.weight", self.target.model.embed_tokens.weight)[tokens]

    def attention(self, layer, queries_from, keys_from, is_causal):
        """The queries are those of the last positions."""

        def heads(part, x):
            x = self.linear(f"{layer}.self_attn.{part}_proj", x).unflatten(-1, (-1, HEAD_DIM))
            if part == "v":
                return x.transpose(0, 1)
            if f"{layer}.self_attn.{part}_norm.weight" in self.weights:
                x = self.norm(f"{layer}.self_attn.{part}_norm", x)
            angles = torch.arange(len(keys_from))[-len(x) :, None] * THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
            rotated = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)[:, None]
            return torch.cat([rotated.real, rotated.imag], -1).transpose(0, 1)

        vectors = heads("q", queries_from), heads("k", keys_from), heads("v", keys_from)
        mixed = F.scaled_dot_product_attention(*vectors, is_causal=is_causal, enable_gqa=True)
        return self.linear(f"{layer}.self_attn.o_proj", mixed.transpose(0, 1).flatten(1))

    def with_mlp(self, layer, x):
        normed = self.norm(f"{layer}.post_attention_layernorm", x)
        gated = F.silu(self.linear(f"{layer}.mlp.gate_proj", normed)) * self.linear(f"{layer}.mlp.up_proj", normed)
        return x + self.linear(f"{layer}.mlp.down_proj", gated)

    def head(self, x):
        logits = self.weights.get("lm_head.weight", self.target.lm_head.weight) @ x
        return torch.full((self.vocabulary,), -torch.inf).index_copy(0, self.token_ids, logits)


def in_speculators_format(kind, layer_config, tokens, **fields):
    methods = [{"proposal_type": "greedy", "speculative_tokens": tokens}]
    config = {"speculators_model_type": kind, "transformer_layer_config": layer_config}
    return config | {"speculators_config": {"algorithm": kind, "proposal_methods": methods}} | fields


class DFlash(Head):
    def __init__(
        self, target, block=5, speculators=False, draft_vocabulary=None, sample_from_anchor=False, taps=(3, 1)
    ):
        super().__init__(target, draft_vocabulary)
        self.block, self.taps, self.mask_token, self.first_row = block, taps, 2, 0 if sample_from_anchor else 1
        shapes = {"fc": (self.width, 2 * self.width), "hidden_norm": (self.width,), "norm": (self.width,)}
        for layer in ("layers.0", "layers.1"):
            shapes |= layer_shapes(layer, self.width, self.width)
            shapes |= {f"{layer}.self_attn.{part}_norm": (HEAD_DIM,) for part in "qk"}
        self.weights |= random_weights(shapes)
        layers, own = self.layer_config("qwen3", 2), {"block_size": block, "mask_token_id": self.mask_token}
        if speculators:
            own |= {"draft_vocab_size": draft_vocabulary, "sample_from_anchor": sample_from_anchor}
            tokens = block - self.first_row
            self.config = in_speculators_format("dflash", layers, tokens, aux_hidden_state_layer_ids=self.taps, **own)
        else:
            own["target_layer_ids"] = [tap - 1 for tap in self.taps]
            names = {"architectures": ["DFlashDraftModel"], "auto_map": {"AutoModel": "dflash.DFlashDraftModel"}}
            self.config = layers | names | {"dflash_config": own, "num_target_layers": len(target.model.layers)}

    def logits(self, known, path):
        states = hidden_states(self.target, known[:-1])
        context = self.norm("hidden_norm", self.linear("fc", torch.cat([states[tap] for tap in self.taps], -1)))
        x = self.embed([known[-1], *[self.mask_token] * (self.block - 1)])
        for layer in ("layers.0", "layers.1"):
            normed = self.norm(f"{layer}.input_layernorm", x)
            x = self.with_mlp(layer, x + self.attention(layer, normed, torch.cat([context, normed]), is_causal=False))
        return self.head(self.norm("norm", x)[self.first_row + len(path)])


class Eagle3(Head):
    def __init__(self, target, speculators=False, draft_vocabulary=None, taps=None, **flags):
        super().__init__(target, draft_vocabulary)
        count, self.flags, self.speculators = len(target.model.layers), flags, speculators
        self.taps, self.layer = taps or (2, count // 2, count - 3), "layers.0" if speculators else "midlayer"
        shapes = {"fc": (self.width, 3 * self.width), "norm": (self.width,), f"{self.layer}.hidden_norm": (self.width,)}
        shapes |= layer_shapes(self.layer, self.width, 2 * self.width)
        shapes |= {"embed_tokens": (self.vocabulary, self.width)} if speculators else {}
        shapes |= {"input_norm": (3 * self.width,)} if flags.get("norm_before_fc") else {}
        shapes |= {f"fc_norm.{number}": (self.width,) for number in range(3) if flags.get("fc_norm")}
        self.weights |= random_weights(shapes)
        layers, own = self.layer_config("llama", 1), {"draft_vocab_size": draft_vocabulary, **flags}
        if speculators:
            self.config = in_speculators_format("eagle3", layers, 4, eagle_aux_hidden_state_layer_ids=taps, **own)
        else:
            nested = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in taps]}} if taps else {}
            self.config = layers | own | nested | {"architectures": ["LlamaForCausalLMEagle3"]}

    def logits(self, known, path):
        states = hidden_states(self.target, known[:-1])
        taps = [states[tap] for tap in self.taps]
        if self.flags.get("fc_norm"):
            taps = [self.norm(f"fc_norm.{number}", tap) for number, tap in enumerate(taps)]
        taps = torch.cat(taps, -1)
        features = self.linear("fc", self.norm("input_norm", taps) if self.flags.get("norm_before_fc") else taps)
        for count in range(len(path) + 1):
            normed = self.norm(f"{self.layer}.hidden_norm", features)
            embedded = self.norm(f"{self.layer}.input_layernorm", self.embed([*known[1:], *path[:count]]))
            both, residual = (
                torch.cat([embedded, normed], -1),
                normed if self.flags.get("norm_before_residual") else features,
            )
            output = self.with_mlp(self.layer, residual + self.attention(self.layer, both, both, is_causal=True))[-1]
            fed_back = self.norm("norm", output) if self.speculators and self.flags.get("norm_output") else output
            features = torch.cat([features, fed_back[None]])
        skips_norm = not self.speculators and self.flags.get("norm_output") is False
        return self.head(output if skips_norm else self.norm("norm", output))


class Mtp:
    """Its layer is that of a transformers model with one layer. `save` adds it to the target's folder."""

    def __init__(self, target, family, **fields):
        self.target, self.is_qwen, width = target, family.startswith("qwen"), target.config.hidden_size
        self.model = make_model(family, num_hidden_layers=1, **fields).model
        names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc") if self.is_qwen else ("enorm", "hnorm", "eh_proj")
        self.weights = random_weights(dict(zip(names, [(width,), (width,), (width, 2 * width)], strict=True)))

    def save(self, folder):
        self.model.save_pretrained(folder / "layer")
        prefix = "mtp." if self.is_qwen else f"model.layers.{len(self.target.model.layers)}."
        tensors = {prefix + name: weight for name, weight in self.weights.items()}
        for name, weight in load_file(folder / "layer/model.safetensors").items():
            name = name.removeprefix("model.")
            if not self.is_qwen:
                name = {"norm.weight": "shared_head.norm.weight"}.get(name, name.removeprefix("layers.0."))
            tensors |= {} if name.startswith("embed_tokens") else {prefix + name: weight}
        save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        key = "mtp_num_hidden_layers" if self.is_qwen else "num_nextn_predict_layers"
        (folder / "config.json").write_text(json.dumps(config | {key: 1}))
        return "mtp"

    def logits(self, known, path):
        *norm_weights, matrix = self.weights.values()
        features = hidden_states(self.target, known[:-1])[-1]
        for count in range(len(path) + 1):
            parts = self.target.model.embed_tokens.weight[[*known[1:], *path[:count]]], features
            normed = (
                F.rms_norm(x, x.shape[-1:], self.is_qwen + w, 1e-6) for x, w in zip(parts, norm_weights, strict=True)
            )
            output = self.model(inputs_embeds=torch.cat(list(normed), -1)[None] @ matrix.T, use_cache=False)[0][0, -1]
            features = torch.cat([features, output[None]])
        return self.target.lm_head(output)


class SmallDecoder:
    """It is the target with noise on its weights, so the two often agree."""

    def __init__(self, target, noise=0.1):
        self.model = copy.deepcopy(target)
        for weight in self.model.parameters():
            weight.add_(torch.randn_like(weight) * weight.std() * noise)

    def save(self, folder):
        self.model.save_pretrained(folder)
        return folder

    def logits(self, known, path):
        return self.model(torch.tensor([[*known, *path]]), use_cache=False).logits[0, -1]


def expected_counts(drafter, branches, prompt, tokens):
    """Returns the rounds and the accepted drafts of a greedy request that gave these tokens."""
    done, rounds = 1, 0
    while done < len(tokens):
        known, path = [*prompt, *tokens[:done]], []
        for count, token in zip(branches, tokens[done:-1], strict=False):
            if token not in drafter.logits(known, path).topk(count).indices:
                break
            path.append(token)
        done, rounds = done + len(path) + 1, rounds + 1
    return rounds, len(tokens) - 1 - rounds

"""Writes tiny quantised checkpoints in each tool's layout. Their codes and scales are random, so every code occurs.

The reference is transformers in float32, on weights that are dequantised here, from tables of the codes' numbers.
"""

import json
from dataclasses import dataclass
from functools import partial

import torch
import transformers
from hf_models import make_model
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# No size is a whole number of units, and K and V have fewer rows than an FP8 block.
SIZES = {"hidden_size": 160, "intermediate_size": 320, "moe_intermediate_size": 96, "num_hidden_layers": 1}


def pack(fields, bits, dtype=torch.int32):
    """Packs the last axis, the first field lowest."""
    count = dtype.itemsize * 8 // bits
    padded = torch.nn.functional.pad(fields.long(), (0, -fields.shape[-1] % count)).unflatten(-1, (-1, count))
    return (padded << torch.arange(count) * bits).sum(-1).to(dtype)


def spread(scales, shape, block):
    """Gives each weight its block's value. A size of 0 stands for the whole axis."""
    rows, columns = (torch.arange(size) // (step or size) for size, step in zip(shape, block, strict=True))
    return scales.float()[rows][:, columns]


def grid_of(shape, block):
    return tuple(-(-size // (step or size)) for size, step in zip(shape, block, strict=True))


def random_scales(shape, block, deviation, dtype=torch.float32):
    """`deviation` is that of the codes' numbers."""
    return ((0.5 + torch.rand(grid_of(shape, block))) / deviation / shape[1] ** 0.5).to(dtype)


def fp8(shape, block, name="weight_scale", dtype=torch.float32, flat=False):
    codes = (torch.randint(127, shape) + 128 * torch.randint(2, shape)).byte().view(torch.float8_e4m3fn)
    scales = random_scales(shape, block, 100, dtype)
    return {"weight": codes, name: scales.squeeze() if flat else scales}, codes.float() * spread(scales, shape, block)


def integers(shape, bits, group, symmetric, dtype):
    block = (1, group)
    codes, scales = torch.randint(1 << bits, shape), random_scales(shape, block, (1 << bits) / 3, dtype)
    zeros = torch.randint(1, 1 << bits, scales.shape)
    zeros = torch.full_like(zeros, 1 << bits - 1) if symmetric else zeros
    return codes, scales, zeros, (codes - spread(zeros, shape, block)) * spread(scales, shape, block)


def packed_integers(shape, bits, group, symmetric=True):
    codes, scales, zeros, weight = integers(shape, bits, group, symmetric, torch.bfloat16)
    tensors = {"weight_packed": pack(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
    return tensors | ({} if symmetric else {"weight_zero_point": pack(zeros.T, bits).T}), weight


def int8(shape):
    codes, scales, zeros, weight = integers(shape, 8, 0, False, torch.float32)
    signed = {"weight": (codes - 128).char(), "weight_zero_point": (zeros - 128).char()}
    return signed | {"weight_scale": scales, "input_scale": torch.ones(1)}, weight


def awq(shape, group):
    codes, scales, zeros, weight = integers(shape, 4, group, False, torch.float16)

    def interleaved(fields):
        return pack(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, weight


def gptq(shape, bits, group, symmetric, offset):
    codes, scales, zeros, weight = integers(shape, bits, group, symmetric, torch.float16)
    tensors = {"qweight": pack(codes, bits).T, "qzeros": pack(zeros.T - offset, bits), "scales": scales.T}
    groups = torch.arange(shape[1], dtype=torch.int32) // (group or shape[1])
    return tensors | {"g_idx": groups, "bias": torch.zeros(shape[0], dtype=torch.float16)}, weight


def nvfp4(shape, is_modelopt):
    codes, factor = torch.randint(16, shape), torch.rand(()) / 200 / shape[1] ** 0.5
    scales = torch.randint(127, grid_of(shape, (1, 16))).byte().view(torch.float8_e4m3fn)
    packed = pack(codes, 4, torch.uint8)
    if is_modelopt:
        tensors = {"weight": packed, "weight_scale_2": factor, "input_scale": torch.ones(())}
    else:
        tensors = {"weight_packed": packed, "weight_global_scale": 1 / factor[None]}
    return tensors | {"weight_scale": scales}, E2M1[codes] * spread(scales, shape, (1, 16)) * factor


def mxfp4(shape):
    codes, exponents = torch.randint(16, shape), torch.randint(118, 124, grid_of(shape, (1, 32)))
    tensors = {"weight_packed": pack(codes, 4, torch.uint8), "weight_scale": exponents.byte()}
    return tensors, E2M1[codes] * 2 ** (spread(exponents, shape, (1, 32)) - 127)


def compressed(stored, bits, kind, strategy, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": bits, "type": kind, "strategy": strategy, **weights}}
    ignored = ["lm_head", r"re:.*mlp\.gate$"]
    return {"quant_method": "compressed-tensors", "format": stored, "config_groups": {"0": group}, "ignore": ignored}


@dataclass(frozen=True)
class Format:
    config: dict
    make: object  # It takes a matrix's shape, and returns its tensors and its dequantised weights.
    device_format: str


FORMATS = {
    "fp8_block": Format(
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        partial(fp8, block=(128, 128), name="weight_scale_inv"),
        "fp8",
    ),
    "fp8_tensor": Format({"quant_method": "fp8"}, partial(fp8, block=(0, 0), flat=True), "fp8"),
    "ct_fp8_channel": Format(
        compressed("float-quantized", 8, "float", "channel"), partial(fp8, block=(1, 0), dtype=torch.bfloat16), "fp8"
    ),
    "ct_fp8_block": Format(
        compressed("float-quantized", 8, "float", "block", block_structure=[48, 64]),
        partial(fp8, block=(48, 64)),
        "fp8",
    ),
    "ct_int8": Format(compressed("int-quantized", 8, "int", "channel", symmetric=False), int8, "int8"),
    "ct_int8_packed": Format(
        compressed("pack-quantized", 8, "int", "group", group_size=64, symmetric=False),
        partial(packed_integers, bits=8, group=64, symmetric=False),
        "int8",
    ),
    "ct_int4": Format(
        compressed("pack-quantized", 4, "int", "group", group_size=96),
        partial(packed_integers, bits=4, group=96),
        "int4",
    ),
    "ct_int4_zeros": Format(
        compressed("pack-quantized", 4, "int", "group", group_size=32, symmetric=False),
        partial(packed_integers, bits=4, group=32, symmetric=False),
        "int4",
    ),
    "ct_nvfp4": Format(
        compressed("nvfp4-pack-quantized", 4, "float", "tensor_group", group_size=16),
        partial(nvfp4, is_modelopt=False),
        "nvfp4",
    ),
    "ct_mxfp4": Format(compressed("mxfp4-pack-quantized", 4, "float", "group", group_size=32), mxfp4, "mxfp4"),
    "modelopt_nvfp4": Format(
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}, partial(nvfp4, is_modelopt=True), "nvfp4"
    ),
    "awq": Format({"quant_method": "awq", "version": "GEMM", "group_size": 128}, partial(awq, group=128), "int4"),
    "gptq": Format(
        {"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": True, "desc_act": True},
        partial(gptq, bits=4, group=0, symmetric=True, offset=1),
        "int4",
    ),
    "gptq_zeros": Format(
        {"quant_method": "gptq", "bits": 8, "group_size": 32, "sym": False},
        partial(gptq, bits=8, group=32, symmetric=False, offset=1),
        "int8",
    ),
    "gptq_v2": Format(
        {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4, "group_size": 64, "sym": False},
        partial(gptq, bits=4, group=64, symmetric=False, offset=0),
        "int4",
    ),
}


def save_checkpoint(folder, tensors, quantization_config=None):
    """Replaces the folder's tensors, and its quantization_config if one is given."""
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
    if quantization_config:
        config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization_config}
        (folder / "config.json").write_text(json.dumps(config))


def save_quantised(folder, name, family="llama", plain=(), **sizes):
    """Returns the reference model. The layers whose names end in one of `plain` keep 16 bits."""
    make_model(family, torch.bfloat16, **SIZES | sizes).save_pretrained(folder)
    stored, dequantised = {}, load_file(folder / "model.safetensors")
    for key, tensor in dequantised.items():
        if (layer := key.removesuffix(".weight")).endswith("_proj") and not layer.endswith(plain) and tensor.ndim == 2:
            parts, dequantised[key] = FORMATS[name].make(tuple(tensor.shape))
            stored |= {f"{layer}.{suffix}": part for suffix, part in parts.items()}
        else:
            stored[key] = tensor
    save_checkpoint(folder, dequantised)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    reference.load_state_dict({key: tensor.clone() for key, tensor in reference.state_dict().items()}, assign=True)
    (folder / "model.safetensors").unlink()
    save_checkpoint(folder, stored, FORMATS[name].config)
    return reference

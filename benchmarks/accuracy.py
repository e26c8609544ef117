"""Compares logits at full model size with transformers' float32, beside the error of transformers' own bf16.

Fails unless mpkc is within twice that error, and gives the same bits again, with and without injected delays.
"""

import sys
from typing import Any

import torch
import transformers
from artifacts import NAMES, SHAPES, artifact, make_parser

import mpkc

STEPS = 256


def make_model(name: str) -> Any:
    """Random weights under which attention is sharp enough for a wrong rotation or mask to show."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(SHAPES / name)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for weight in model.requires_grad_(False).parameters():
        weight.normal_(*((1, 0.1) if weight.ndim == 1 else (0, weight.shape[1] ** -0.5)))
    return model


def errors(logits: Any, reference: Any) -> tuple[float, float]:
    """The mean and the worst over all positions, of the relative distance."""
    rows = (logits.float() - reference).norm(dim=-1) / reference.norm(dim=-1)
    return float(rows.mean()), float(rows.max())


def check(name: str, folder: Any, batch: int) -> bool:
    model = make_model(name)
    ids = torch.randint(model.config.vocab_size, (batch, STEPS), device="cuda")
    runs = []
    for jitter_seed, repeats in ((0, 2), (1, 1)):
        with mpkc.load(folder, weights=model.state_dict(), jitter_seed=jitter_seed) as ours:
            for _ in range(repeats):
                logits = torch.full((batch, STEPS, ours.vocabulary), torch.nan, device="cuda")
                runs.append(ours.run({"input_ids": ids}, outputs={"logits": logits})["logits"])
    in_bf16 = model(ids, use_cache=False).logits
    reference = model.float()(ids, use_cache=False).logits
    own, theirs = errors(runs[0], reference), errors(in_bf16, reference)
    repeats_exactly = all(torch.equal(runs[0], other) for other in runs[1:])
    print(f"| {name} | {batch} | {own[0]:.4f}, {own[1]:.4f} | {theirs[0]:.4f}, {theirs[1]:.4f} | {repeats_exactly} |")
    return repeats_exactly and all(a <= 2 * b for a, b in zip(own, theirs, strict=True))


def main() -> int:
    parser = make_parser(__doc__, NAMES[:2])
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU, and a CUDA build of PyTorch")
    print(f"{torch.cuda.get_device_name()}, transformers {transformers.__version__}, {STEPS} teacher-forced steps")
    print("| Model | Batch | mpkc: mean, worst | transformers' bf16 | Same bits |\n|---|---|---|---|---|")
    folders = {name: artifact(name, options.compiled) for name in options.models}
    passed = [check(name, folder, batch) for name, folder in folders.items() for batch in options.batch]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

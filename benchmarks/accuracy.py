"""Compares logits at full model size with transformers' float32, beside the error of transformers' own bf16.

Fails unless mpkc is within twice that error, and gives the same bits again, also with delays and NaN-filled buffers.
A sparse model is cut to a few layers, and compared only at positions where no router is close to a tie.
"""

import sys
from typing import Any

import torch
import transformers
from artifacts import (
    MAX_CONTEXT,
    NAMES,
    SPARSE,
    artifact,
    config_of,
    make_parser,
    parse_for_gpu,
    print_heading,
    print_row,
)

import mpkc

# Batch, length, and the rows of a step. The long one has its attention split, or comes in several chunks.
CASES = [(1, 2100, 1), (16, 256, 1), (1, 2100, 1024), (16, 256, 1024)]
LAYERS = {SPARSE: 3}  # each leaves fewer positions without a tie
LEAST_MARGIN = 0.05  # between the logits of the last expert that is chosen and the first that isn't


def make_model(name: str) -> Any:
    """Random weights under which attention is sharp enough for a wrong rotation or mask to show."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**config_of(name, LAYERS.get(name)))
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for weight in model.requires_grad_(False).parameters():
        weight.normal_(*((1, 0.1) if weight.ndim == 1 else (0, weight.shape[-1] ** -0.5)))
    return model


def reference_of(model: Any, ids: Any) -> tuple[Any, Any]:
    """The logits, and which positions count."""
    chosen = getattr(model.config, "num_experts_per_tok", 0)
    result = model(ids, use_cache=False, **{"output_router_logits": True} if chosen else {})
    counts = torch.ones_like(ids, dtype=torch.bool)
    for logits in result.router_logits if chosen else ():
        best = logits.topk(chosen + 1).values
        counts &= (best[:, -2] - best[:, -1] > LEAST_MARGIN).view(ids.shape)
    return result.logits, counts


def errors(logits: Any, reference: Any, counts: Any) -> tuple[float, float]:
    """The mean and the worst over the positions, of the relative distance."""
    rows = ((logits.float() - reference).norm(dim=-1) / reference.norm(dim=-1))[counts]
    return float(rows.mean()), float(rows.max())


def check(name: str, folder: Any, batch: int, length: int, step_rows: int) -> bool:
    model = make_model(name)
    ids = torch.randint(model.config.vocab_size, (batch, length), device="cuda")
    runs = []
    for jitter_seed, fill, repeats in ((0, "zero", 2), (1, "nan", 1)):
        options: dict[str, Any] = {"jitter_seed": jitter_seed, "fill": fill, "step_rows": step_rows}
        with mpkc.load(folder, weights=model.state_dict(), kv_positions=MAX_CONTEXT, **options) as ours:
            for _ in range(repeats):
                logits = torch.full((batch, length, ours.vocabulary), torch.nan, device="cuda")
                runs.append(ours.run({"input_ids": ids}, outputs={"logits": logits})["logits"])
    in_bf16 = model(ids, use_cache=False).logits
    model.set_experts_implementation("eager")
    reference, counts = reference_of(model.float(), ids)
    own, theirs = errors(runs[0], reference, counts), errors(in_bf16, reference, counts)
    repeats_exactly = all(torch.equal(runs[0], other) for other in runs[1:])
    shown = (f"{mean:.4f}, {worst:.4f}" for mean, worst in (own, theirs))
    print_row(name, batch, length, int(counts.sum()), "wide" if step_rows > 1 else "narrow", *shown, repeats_exactly)
    return repeats_exactly and all(a <= 2 * b for a, b in zip(own, theirs, strict=True))


def main() -> int:
    parser = make_parser(__doc__, NAMES[:2])
    parser.add_argument("--batch", type=int, nargs="+", help="check these at length 256, in place of the table's")
    options = parse_for_gpu(parser)
    cases = [(batch, 256, rows) for batch in options.batch for rows in (1, 1024)] if options.batch else CASES
    print(f"transformers {transformers.__version__}")
    print_heading(
        "Model", "Batch", "Length", "Positions", "Steps", "mpkc: mean, worst", "transformers' bf16", "Same bits"
    )
    folders = {name: artifact(name, options.compiled, LAYERS.get(name)) for name in options.models}
    passed = [check(name, folder, *case) for name, folder in folders.items() for case in cases]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

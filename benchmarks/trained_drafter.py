"""Trains a small target and a drafter on Python's library, and times speculation with the acceptance that they have.

The target has the layers of Qwen3-0.6B. The drafter has two of them, and learns the target's distribution meanwhile.
The prompts come from files that neither has seen.
"""

import argparse
import itertools
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any, Literal

import tokenizers
import torch
import torch.nn.functional as F
import transformers
from artifacts import NAMES, config_of, parse_for_gpu, print_heading, print_row

import mpkc

VOCABULARY, DRAFTER_LAYERS, LEARNING_RATE = 8192, 2, 6e-4
BATCH, LENGTH = 16, 512
PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 32, 128, 256
ROUNDINGS: tuple[Literal["fp8", "int4"] | None, ...] = (None, "fp8", "int4")
TEMPERATURES = (0.0, 1.0)


def read_corpus() -> tuple[Any, list[list[int]]]:
    """Returns the tokens to train on, and the prompts."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
    texts = [path.read_text(errors="replace") for path in paths if "-packages" not in str(path)]
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, VOCABULARY, show_progress=False)
    files = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    long_files = [file for file in files if len(file) > 8 * PROMPT_TOKENS]
    held_out = long_files[:: len(long_files) // PROMPTS][:PROMPTS]
    tokens = torch.tensor([token for file in files if file not in held_out for token in file])
    return tokens, [file[len(file) // 2 :][:PROMPT_TOKENS] for file in held_out]


def make_model(layers: int | None) -> Any:
    config = config_of(NAMES[0], layers) | {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config), dtype="float32")


def train(target: Any, drafter: Any, tokens: Any, seconds: float) -> None:
    optimiser = torch.optim.AdamW([*target.parameters(), *drafter.parameters()], betas=(0.9, 0.95), fused=True)
    start = time.monotonic()
    for step in itertools.count(1):
        if (progress := (time.monotonic() - start) / seconds) >= 1:
            break
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(10 * progress, 1 - progress)
        places = torch.randint(len(tokens) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)
        ids = tokens[places].to(target.device)
        with torch.autocast(target.device.type, torch.bfloat16):
            taught, drafted = (model(ids[:, :-1], use_cache=False).logits.flatten(0, 1) for model in (target, drafter))
            loss = F.cross_entropy(taught, ids[:, 1:].flatten())
            imitation = F.cross_entropy(drafted, taught.detach().softmax(-1))
        (loss + imitation).backward()
        for model in (target, drafter):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
        trained_tokens = step * BATCH * LENGTH
    print(f"{trained_tokens:,} tokens from a corpus of {len(tokens):,}; the target's last loss is {loss.item():.2f}")


def save(scratch: Path, target: Any, drafter: Any) -> None:
    target.bfloat16().save_pretrained(scratch / "target")
    drafter.bfloat16().save_pretrained(scratch / "drafter")


def build(scratch: Path, rounding: Literal["fp8", "int4"] | None) -> Path:
    options: dict[str, Any] = {"max_context": LENGTH, "max_batch": 1, "prefill_rows": PROMPT_TOKENS, "tuning": "none"}
    output = scratch / f"compiled-{rounding}"
    return mpkc.compile(scratch / "target", output, draft=scratch / "drafter", draft_quantize=rounding, **options)


def measure(folder: Path, prompts: list[list[int]], speculate: Any, temperature: float) -> tuple[float, float]:
    """Returns the tokens a second, with the prompts' time, and the tokens a round."""
    requests = [
        mpkc.Request(prompt, NEW_TOKENS, ignore_eos=True, temperature=temperature, seed=0) for prompt in prompts
    ]
    with mpkc.load(folder, speculate=speculate, prefix_cache=False, kv_positions=2 * LENGTH) as model:
        model.submit(requests[0]).result()
        before, start = model.statistics(), time.perf_counter()
        tokens = sum(len(model.submit(request).result()) for request in requests)
        seconds, after = time.perf_counter() - start, model.statistics()
    accepted = after["accepted_draft_tokens"] - before["accepted_draft_tokens"]
    return tokens / seconds, (tokens - len(prompts)) / (tokens - len(prompts) - accepted)


def report(folders: list[Path], prompts: list[list[int]]) -> None:
    print_heading("Temperature", "`--draft-quantize`", "Tokens a round", "`never`", "`always`", "`auto`", "Speed-up")
    for temperature in TEMPERATURES:
        plain, _ = measure(folders[0], prompts, "never", temperature)
        for rounding, folder in zip(ROUNDINGS, folders, strict=True):
            (always, a_round), (auto, _) = (measure(folder, prompts, how, temperature) for how in ("always", "auto"))
            rates = (f"{rate:,.0f}" for rate in (plain, always, auto))
            print_row(temperature, rounding or "", f"{a_round:.2f}", *rates, f"{auto / plain:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="how long to train")
    options = parse_for_gpu(parser)
    torch.manual_seed(0)
    tokens, prompts = read_corpus()
    target, drafter = make_model(None).cuda(), make_model(DRAFTER_LAYERS).cuda()
    train(target, drafter, tokens, options.seconds)
    with tempfile.TemporaryDirectory() as scratch:
        save(Path(scratch), target, drafter)
        report([build(Path(scratch), rounding) for rounding in ROUNDINGS], prompts)


if __name__ == "__main__":
    main()

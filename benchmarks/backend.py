"""Times modules under torch.compile(backend="mpkc") beside torch.compile(mode="reduce-overhead"), on random weights."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
CALLS, ROUNDS = 200, 9
PROMPT, CACHE = 128, 2048


def encoder(dtype: Any) -> Callable[[Any], Callable[[], Any]]:
    """Runs MiniLM's shape at batch 1 and 32 tokens."""
    model = transformers.AutoModel.from_config(transformers.BertConfig(**MINILM), dtype=dtype).eval()
    ids, mask, types = torch.randint(30000, (1, 32)), (torch.arange(32) < 29).long()[None], torch.zeros(1, 32).long()

    def bind(compile: Any) -> Callable[[], Any]:
        compiled = compile(model)
        return lambda: compiled(input_ids=ids, attention_mask=mask, token_type_ids=types).last_hidden_state

    return bind


def mlp(dtype: Any) -> Callable[[Any], Callable[[], Any]]:
    """Runs four blocks of 512, 2048 and 512 columns with a GELU, at batch 8."""
    sizes = [(512, 2048), (2048, 512)] * 4
    layers = [layer for size in sizes for layer in (torch.nn.Linear(*size), torch.nn.GELU())]
    model, x = torch.nn.Sequential(*layers[:-1]).to(dtype).eval(), torch.randn(8, 512).to(dtype)

    def bind(compile: Any) -> Callable[[], Any]:
        compiled = compile(model)
        return lambda: compiled(x)

    return bind


def decoder(dtype: Any) -> Callable[[Any], Callable[[], Any]]:
    """Runs one decode step of Qwen3-0.6B after 128 tokens, in transformers' static cache of 2,048 positions."""
    config = transformers.AutoConfig.from_pretrained(Path(__file__).parent / "shapes/qwen3-0.6b")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    ids, positions = torch.randint(30000, (1, PROMPT + 1)), torch.tensor([[PROMPT]])
    mask, token = (torch.arange(CACHE) <= PROMPT).view(1, 1, 1, -1), ids[:, -1:].clone()

    def bind(compile: Any) -> Callable[[], Any]:
        cache, compiled = transformers.StaticCache(config, max_cache_len=CACHE), compile(model)
        model(ids[:, :-1], past_key_values=cache)
        lengths = [layer.cumulative_length for layer in cache.layers]
        starts = [length.clone() for length in lengths]

        def step() -> Any:
            torch._foreach_copy_(lengths, starts)
            return compiled(token, attention_mask=mask, position_ids=positions, past_key_values=cache).logits

        return step

    return bind


def microseconds(call: Callable[[], Any], waits: bool) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
        if waits:
            torch.cuda.synchronize()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / CALLS * 1e6


def main() -> None:
    cases = {case.__name__: case for case in (encoder, mlp, decoder)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases), metavar="|".join(cases))
    parser.add_argument("--dtype", default="bf16", choices=DTYPES)
    options = parser.parse_args()
    print(torch.cuda.get_device_name(), "- microseconds a call, waiting after each and back to back")
    for name in options.cases:
        torch.manual_seed(0)
        torch.compiler.reset()
        with torch.device("cuda"):
            bind = cases[name](DTYPES[options.dtype])
        with torch.no_grad():
            want = bind(lambda model: model)().float()
            calls = {
                "mpkc": bind(lambda model: torch.compile(model, backend="mpkc", options={"fallback": False})),
                "reduce-overhead": bind(lambda model: torch.compile(model, mode="reduce-overhead")),
            }
            errors = {
                method: max(float((call() - want).norm() / want.norm()) for _ in range(5))
                for method, call in calls.items()
            }
            # The calls alternate, so that a change in the machine's speed affects both.
            rounds = [
                [microseconds(call, waits) for call in calls.values() for waits in (True, False)] for _ in range(ROUNDS)
            ]
        times = [statistics.median(column) for column in zip(*rounds, strict=True)]
        for method, waiting, queued in zip(calls, times[::2], times[1::2], strict=True):
            print(
                f"{name:8} {options.dtype} {method:16} {waiting:8.1f} {queued:8.1f}   {errors[method]:.1e} from eager",
                flush=True,
            )


if __name__ == "__main__":
    main()

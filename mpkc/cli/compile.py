import atexit
import gc
from pathlib import Path
from typing import Any

import click

from mpkc import api
from mpkc.cli.common import PATH, read_arrays
from mpkc.errors import InputError


@click.command()
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="DIR", type=PATH, help="The output folder.")
@click.option(
    "--arch",
    help="sm_80, sm_86, sm_89, sm_90a, sm_100a, sm_103a, sm_120a, sm_121a, host (the CPU emulator), "
    "or auto (this GPU, else host). "
    "A:B builds the kernel of A to run on B.  [default: this GPU, else sm_90a]",
)
@click.option(
    "--dtype",
    metavar="bf16|fp16|fp32",
    help="The type of weights and activations.  [default: the file's own, else bf16]",
)
@click.option("--max-batch", default=16, help="The most requests in a step, up to 64; rounded up to a power of two.")
@click.option(
    "--max-context",
    type=int,
    help="The most tokens in a request, prompt included.  [default: 4096, or the model's own limit]",
)
@click.option(
    "--prefill-rows", type=int, help="The most tokens in a prefill step.  [default: 2048; 128 on the emulator]"
)
@click.option(
    "--launch",
    metavar="aot|jit|hybrid",
    help="aot assigns tasks to SMs at compile time, and jit as they become ready. hybrid uses jit only for "
    "attention.  [default: aot]",
)
@click.option(
    "--balance",
    metavar="hybrid|static",
    help="For MoE layers: hybrid divides the chosen experts' work evenly among the workers, and static gives each "
    "expert fixed workers.  [default: hybrid]",
)
@click.option("--tp", default=1, metavar="N", help="The tensor-parallel size of a decoder: 1, 2, 4 or 8 GPUs.")
@click.option(
    "--weights",
    metavar="auto|plain|packed",
    help="packed keeps bf16 matrices losslessly in 12 bits a weight. auto packs only those that it makes "
    "faster.  [default: auto]",
)
@click.option(
    "--quantize",
    metavar="fp8|int4",
    help="Round the layers of a 16-bit model, and print the error. A quantised checkpoint needs no option.",
)
@click.option(
    "--draft",
    metavar="lookup|mtp|MODEL",
    help="Speculate with this drafter: n-grams of the request, the checkpoint's own MTP head, or a smaller decoder, "
    "DFlash or EAGLE-3 folder or hub name.",
)
@click.option("--draft-tokens", type=int, metavar="N", help="The length of a chain.  [default: the drafter's own]")
@click.option("--draft-tree", metavar="N,N,...", help="Draft a tree, with so many branches of a node at each depth.")
@click.option(
    "--draft-quantize", metavar="fp8|int4", help="Round the drafter's layers, and its own copy of the LM head."
)
@click.option(
    "--hand-over",
    metavar="data|tile|operator",
    help="How a task syncs with its producers. data polls its inputs where that is safe; tile and operator wait "
    "for a counter of finished tiles or operators.  [default: data]",
)
@click.option("--tuning", metavar="FILE|none", help="A result of `mpkc tune`.  [default: the one saved for the model]")
@click.option("--dim", multiple=True, metavar="NAME=N[,N...]", help="The sizes of a free dimension, or of INPUT.AXIS.")
@click.option("--example-inputs", metavar="FILE.npz", type=PATH, help="Take free dimensions from these arrays.")
@click.option("--random-weights", is_flag=True, help="Store no weights, and fill them at random when loading.")
@click.option("--name", default="model", help="The library is libNAME.so.")
@click.option("--workers", type=int, help="SMs that run tasks.  [default: up to 128; 4 on the emulator]")
@click.option("--no-build", is_flag=True, help="Leave the library to `mpkc build`.")
@click.option("--dump-ir", metavar="DIR", type=PATH, help="Write the IR after each pass.")
def compile(model: str, output: Path, no_build: bool, **options: Any) -> None:
    """Compile MODEL: an .onnx or .pt2 file, or a Hugging Face folder or hub name."""
    # Without this, Python's last collections would visit every object of torch before the process ends.
    atexit.register(gc.freeze)
    api.compile(model, output, build=not no_build, **compile_keywords(options))


def compile_keywords(options: dict[str, Any]) -> dict[str, Any]:
    """Turns any of the command's options into the keywords of `mpkc.compile`."""
    keywords = dict(options)
    if "dim" in keywords:
        keywords["dims"] = dict(map(_size, keywords.pop("dim")))
    if keywords.get("example_inputs"):
        keywords["example_inputs"] = read_arrays(keywords["example_inputs"])
    if (tree := keywords.get("draft_tree")) is not None:
        if not all(count.strip().isdecimal() for count in tree.split(",")):
            raise InputError(f"--draft-tree takes N,N,..., not '{tree}'")
        keywords["draft_tree"] = list(map(int, tree.split(",")))
    return keywords


def _size(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    if not name or not all(size.isdecimal() for size in sizes.split(",")):
        raise InputError(f"--dim takes NAME=N or NAME=N,N,..., not '{text}'")
    return name, list(map(int, sizes.split(",")))


@click.command()
@click.argument("folder", metavar="DIR", type=PATH)
def build(folder: Path) -> None:
    """Build the library of a compiled model from its sources."""
    api.build(folder)

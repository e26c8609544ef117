"""Compiling, building and verifying. The options are those of the command line."""

import logging
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from mpkc import _runtime
from mpkc.arguments import PathLike, require_range
from mpkc.choices import Choices, HandOver, Weights, saved_choices, tuning_key
from mpkc.codegen import folder, toolchain
from mpkc.errors import InputError, UnsupportedError
from mpkc.target import RANK_COUNTS, Balance, Launch, choose_target

if TYPE_CHECKING:
    from mpkc.ir.graph import Graph
    from mpkc.tuning import Tuned
    from mpkc.verification import Report

log = logging.getLogger("mpkc")

MOST_CONTEXT = 1 << 20


def compile(
    model: PathLike,
    output: PathLike,
    *,
    arch: str | None = None,
    dtype: str | None = None,
    max_batch: int = 16,
    max_context: int | None = None,
    dims: Mapping[str, int | Sequence[int]] | None = None,
    example_inputs: Mapping[str, Any] | None = None,
    random_weights: bool = False,
    build: bool = True,
    dump_ir: PathLike | None = None,
    name: str = "model",
    workers: int | None = None,
    prefill_rows: int | None = None,
    launch: Launch | None = None,
    balance: Balance | None = None,
    tp: int = 1,
    hand_over: HandOver | None = None,
    weights: Weights | None = None,
    tuning: PathLike | None = None,
) -> Path:
    """Compiles an .onnx or .pt2 file, or a Hugging Face folder or hub name, and returns the output folder."""
    # Loading and running a compiled model needs none of these.
    from mpkc.codegen.emit import emit
    from mpkc.frontend import import_model
    from mpkc.pipeline import make_general_plan, make_plan

    if dtype not in (None, "bf16", "fp16", "fp32"):
        raise InputError(f"--dtype must be bf16, fp16 or fp32, not {dtype}")
    require_range("--max-batch", max_batch, 1, _runtime.MAX_ROWS)
    if max_context is not None:
        require_range("--max-context", max_context, 1, MOST_CONTEXT)
    if prefill_rows is not None:
        require_range("--prefill-rows", prefill_rows, _runtime.PANEL_ROWS, _runtime.MAX_WIDE_ROWS)
    if launch not in (None, *get_args(Launch)):
        raise InputError(f"--launch must be aot, jit or hybrid, not {launch}")
    if balance not in (None, *get_args(Balance)):
        raise InputError(f"--balance must be hybrid or static, not {balance}")
    if not isinstance(tp, int) or tp not in RANK_COUNTS:
        raise InputError(f"--tp must be 1, 2, 4 or 8, not {tp}")
    asked = {"workers": workers, "weights": weights, "hand_over": hand_over}
    choices = (Choices() if tuning in (None, "none") else Choices.read(Path(tuning))).changed(**asked)
    if tp > 1 and (dtype == "fp32" or launch not in (None, "aot")):
        raise InputError("--tp needs --dtype bf16 or fp16, and --launch aot")
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", name):
        raise InputError(f"--name may have letters, digits, '_', '.' and '-', and '{name}' has more")
    target, library, output = choose_target(arch, choices.workers), f"lib{name}.so", Path(output)
    if launch not in (None, "aot") and not target.design.allows_jit:
        raise InputError(f"--launch {launch} needs sm_90a or sm_100a; on {target.design.name}, leave it out")
    # What would fail at the end fails now.
    folder.require_writable(output, ["graph.bin", "weights.safetensors", library])
    if build:
        toolchain.find_compiler(target.arch)
    if build and toolchain.needs_nvshmem(target.arch, tp):
        toolchain.find_nvshmem()

    shapes = {key: tuple(value.shape) for key, value in (example_inputs or {}).items()}
    imported = import_model(os.fspath(model), max_context, dims or {}, shapes, random_weights, dtype)
    if tp > 1 and not imported.graph.is_decoder:
        raise UnsupportedError("--tp splits decoders, and this model is not one")
    dtype = dtype or _own_dtype(imported.graph)
    dump = Path(dump_ir) if dump_ir else None
    launch = launch or "aot"  # it measures fastest for every bucket; see docs/performance.md
    key = tuning_key(imported.graph, target.arch, dtype, launch) if imported.graph.is_decoder and tp == 1 else None
    if key and tuning is None:
        choices = saved_choices(key).changed(**asked)
        target = choose_target(arch, choices.workers)
    if imported.graph.is_general:
        plan = make_general_plan(
            imported.graphs, target, dtype, dump, launch=launch, choices=choices, random_weights=random_weights
        )
    else:
        rows = prefill_rows or target.prefill_rows
        plan = make_plan(
            imported.graph,
            target,
            dtype,
            max_batch,
            dump,
            prefill_rows=rows,
            launch=launch,
            balance=balance or "hybrid",
            ranks=tp,
            choices=choices,
            random_weights=random_weights,
        )
    emit(
        plan,
        output,
        library=library,
        build=build,
        random_weights=random_weights,
        dims={name: list(dict.fromkeys(own[name] for own in imported.sizes)) for name in imported.sizes[0]},
        stop_tokens=imported.stop_tokens,
        tokenizer_files=imported.tokenizer_files,
        notes=imported.notes,
        facts={"launch": launch, "tuning_key": key},
    )
    return output


def build(output: PathLike) -> Path:
    """Builds the library of a folder that was compiled with `build=False`, or on another kind of machine."""
    output = Path(output)
    manifest = folder.read_manifest(output)
    folder.require_writable(output, [manifest["library"]])
    toolchain.build_library(output, manifest["arch"], manifest["library"], manifest.get("ranks", 1))
    folder.add_file(output, manifest["library"])
    return output


def verify(
    output: PathLike,
    model: PathLike,
    *,
    inputs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    seed: int = 0,
    device: int = 0,
) -> "Report":
    """Compares a compiled model with NumPy's evaluation of the model that it was compiled from."""
    from mpkc import verification

    return verification.verify(output, model, inputs, tolerance, seed, device)


def tune(
    output: PathLike, *, batch: int = 1, context: int | None = None, vary: Sequence[str] = (), device: int = 0
) -> "Tuned":
    """Searches for a compiled decoder's fastest kernel on this GPU, and saves the choices for `compile` to reuse."""
    from mpkc import tuning

    return tuning.tune(Path(output), batch, context, vary, device)


def _own_dtype(graph: "Graph") -> str:
    sizes: Counter[str] = Counter()
    for weight in graph.weights():
        sizes[weight.dtype] += 0 if weight.derived else prod(weight.shape)
    stored = max(sizes, key=sizes.__getitem__, default="float32")
    if stored not in ("bfloat16", "float16"):
        log.warning("the model is %s, and is compiled as bf16; --dtype fp16 keeps more digits, and fp32 all", stored)
    return "fp16" if stored == "float16" else "bf16"

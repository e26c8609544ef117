"""Compiling and loading. The options are those of the command line."""

import logging
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from mpkc import _runtime
from mpkc.arguments import as_tensor
from mpkc.codegen import folder, toolchain
from mpkc.errors import ArtifactError, InputError
from mpkc.model import Model
from mpkc.target import Balance, Launch, choose_target

if TYPE_CHECKING:
    from mpkc.ir.graph import Graph
    from mpkc.verification import Report

log = logging.getLogger("mpkc")

PathLike: TypeAlias = str | os.PathLike[str]
MOST_CONTEXT = 1 << 20
FILLS = (None, "zero", "nan")  # in the order of mpkc_fill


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
) -> Path:
    """Compiles an .onnx or .pt2 file, or a Hugging Face folder or hub name, and returns the output folder."""
    # Loading and running a compiled model needs none of these.
    from mpkc.codegen.emit import emit
    from mpkc.frontend import import_model
    from mpkc.pipeline import make_general_plan, make_plan

    if dtype not in (None, "bf16", "fp16", "fp32"):
        raise InputError(f"--dtype must be bf16, fp16 or fp32, not {dtype}")
    _require_range("--max-batch", max_batch, 1, _runtime.MAX_ROWS)
    if max_context is not None:
        _require_range("--max-context", max_context, 1, MOST_CONTEXT)
    if prefill_rows is not None:
        _require_range("--prefill-rows", prefill_rows, _runtime.PANEL_ROWS, _runtime.MAX_WIDE_ROWS)
    if launch not in (None, *get_args(Launch)):
        raise InputError(f"--launch must be aot, jit or hybrid, not {launch}")
    if balance not in (None, *get_args(Balance)):
        raise InputError(f"--balance must be hybrid or static, not {balance}")
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", name):
        raise InputError(f"--name may have letters, digits, '_', '.' and '-', and '{name}' has more")
    target, library, output = choose_target(arch, workers), f"lib{name}.so", Path(output)
    # What would fail at the end fails now.
    folder.require_writable(output, ["graph.bin", "weights.safetensors", library])
    if build:
        toolchain.find_compiler(target.arch)

    shapes = {key: tuple(value.shape) for key, value in (example_inputs or {}).items()}
    imported = import_model(os.fspath(model), max_context, dims or {}, shapes, random_weights, dtype)
    dtype = dtype or _own_dtype(imported.graph)
    dump = Path(dump_ir) if dump_ir else None
    launch = launch or "aot"  # it measures fastest for every bucket; see docs/performance.md
    if imported.graph.is_general:
        plan = make_general_plan(imported.graphs, target, dtype, dump, launch=launch)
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
    )
    return output


def build(output: PathLike) -> Path:
    """Builds the library of a folder that was compiled with `build=False`, or on another kind of machine."""
    output = Path(output)
    manifest = folder.read_manifest(output)
    folder.require_writable(output, [manifest["library"]])
    toolchain.build_library(output, manifest["arch"], manifest["library"])
    folder.write_manifest(output, manifest | {"files": sorted({*manifest["files"], manifest["library"]})})
    return output


def load(
    output: PathLike,
    *,
    weights: Mapping[str, Any] | None = None,
    device: int = 0,
    deadline: float = 10.0,
    jitter_seed: int = 0,
    loads_in_flight: int | None = None,
    kv_positions: int | None = None,
    step_rows: int | None = None,
    steps_a_launch: int | None = None,
    fill: Literal["zero", "nan"] | None = None,
) -> Model:
    """Puts a compiled model on its device.

    `weights` are copied in place of the stored ones of the same names. `deadline` is in seconds, for each wait in the
    kernel. A `jitter_seed` other than 0 injects random delays, and `fill` sets what activations and KV pages hold at
    first; neither may change a result. A decoder's requests share `kv_positions`, a step takes up to `step_rows`
    tokens, and a busy kernel lets others have the GPU after `steps_a_launch`.
    """
    output = Path(output)
    library = output / folder.read_manifest(output)["library"]
    if not library.exists():
        raise ArtifactError(f"{library} is missing; `mpkc build {output}` builds it")
    if not 0.001 <= deadline <= 4e6:
        raise InputError(f"the deadline must be from 0.001 to 4,000,000 seconds, not {deadline}")
    _require_range("the device", device, 0, 2**31 - 1)
    _require_range("the jitter seed", jitter_seed, 0, 2**32 - 1)
    counts = {
        "loads_in_flight": loads_in_flight,
        "kv_positions": kv_positions,
        "step_rows": step_rows,
        "steps_a_launch": steps_a_launch,
    }
    for name, count in counts.items():
        _require_range(name, 1 if count is None else count, 1, 2**32 - 1)
    if fill not in FILLS:
        raise InputError(f"fill must be 'zero' or 'nan', not {fill!r}")
    handle = _runtime.Model(
        str(library),
        str(output),
        {name: as_tensor(name, value) for name, value in (weights or {}).items()},
        device=device,
        deadline_ms=round(deadline * 1000),
        jitter_seed=jitter_seed,
        fill=FILLS.index(fill),
        **{name: count or 0 for name, count in counts.items()},
    )
    model = Model(output, handle)
    if kv_positions is None and model.kv_positions < model.max_batch * model.max_context:
        log.warning("the KV cache has room for %d positions; beyond that, requests take turns", model.kv_positions)
    return model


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


def _require_range(what: str, value: int, least: int, most: int) -> None:
    if not isinstance(value, int) or not least <= value <= most:
        raise InputError(f"{what} must be a whole number from {least} to {most}, not {value}")


def _own_dtype(graph: "Graph") -> str:
    sizes: Counter[str] = Counter()
    for weight in graph.weights():
        sizes[weight.dtype] += 0 if weight.derived else prod(weight.shape)
    stored = max(sizes, key=sizes.__getitem__, default="float32")
    if stored not in ("bfloat16", "float16"):
        log.warning("the model is %s, and is compiled as bf16; --dtype fp16 keeps more digits, and fp32 all", stored)
    return "fp16" if stored == "float16" else "bf16"

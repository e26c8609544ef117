"""Compiling, building and verifying. The options are those of the command line."""

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_args

from mpkc import _runtime
from mpkc.artifact import folder, nvshmem
from mpkc.codegen import toolchain
from mpkc.codegen.tuning_file import read_choices, saved_choices, tuning_key
from mpkc.errors import InputError, UnsupportedError
from mpkc.ir.choices import Choices, HandOver, Weights
from mpkc.ir.quantisation import Quantize
from mpkc.support.arguments import (
    PathLike,
    as_array,
    as_flag,
    as_integer,
    as_iterator,
    as_named,
    as_number,
    as_path,
    as_text,
    public,
    require_choice,
    require_range,
    shape_of_example,
)
from mpkc.target import RANK_COUNTS, Balance, Launch, choose_target, is_emulated

if TYPE_CHECKING:
    from mpkc.ir.graph import Graph
    from mpkc.tools.tune import Tuned
    from mpkc.tools.verify import Report

log = logging.getLogger("mpkc")

MAX_CONTEXT = 1 << 20


@public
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
    quantize: Quantize | None = None,
    draft: PathLike | None = None,
    draft_tokens: int | None = None,
    draft_tree: Sequence[int] | None = None,
    draft_quantize: Quantize | None = None,
) -> Path:
    """Compiles an .onnx or .pt2 file, or a Hugging Face folder or hub name, and returns the output folder."""
    # Loading and running a compiled model needs none of these.
    from mpkc.codegen.early_build import EarlyBuild
    from mpkc.codegen.emit import emit
    from mpkc.frontend import import_model
    from mpkc.frontend.drafters import find_drafter, import_drafter
    from mpkc.frontend.drafters.options import DraftOptions, branches_of
    from mpkc.frontend.quantised.rounding import round_drafter
    from mpkc.pipeline import make_general_plan, make_plan

    # Only Python can pass a wrong type, so these errors name its keywords. Those below name the command's options.
    as_path("model", model)
    output = as_path("output", output)
    dump = None if dump_ir is None else as_path("dump_ir", dump_ir)
    tuning_file = None if tuning is None else as_path("tuning", tuning)
    arch = None if arch is None else as_text("arch", arch)
    name = as_text("name", name)
    hand_over = hand_over if hand_over is None else cast(HandOver, as_text("hand_over", hand_over))
    max_batch = as_integer("max_batch", max_batch, 64)
    max_context = None if max_context is None else as_integer("max_context", max_context, 64)
    prefill_rows = None if prefill_rows is None else as_integer("prefill_rows", prefill_rows, 64)
    workers = None if workers is None else as_integer("workers", workers, 64)
    tp = as_integer("tp", tp, 64)
    random_weights = as_flag("random_weights", random_weights)
    build = as_flag("build", build)
    dims = {dimension: _sizes(dimension, given) for dimension, given in as_named("dims", dims).items()}
    if draft is not None:
        as_path("draft", draft)
    draft_tokens = None if draft_tokens is None else as_integer("draft_tokens", draft_tokens, 64)
    if draft_tree is not None:
        draft_tree = [as_integer("draft_tree", count, 64) for count in as_iterator("draft_tree", draft_tree, "numbers")]
    examples = as_named("example_inputs", example_inputs)
    shapes = {key: shape_of_example(f"example_inputs[{key}]", value) for key, value in examples.items()}

    require_choice("--dtype", dtype, ("bf16", "fp16", "fp32"))
    require_choice("--launch", launch, get_args(Launch))
    require_choice("--balance", balance, get_args(Balance))
    require_choice("--weights", weights, get_args(Weights))
    require_choice("--quantize", quantize, get_args(Quantize))
    if quantize and dtype == "fp32":
        raise InputError("--quantize needs --dtype bf16 or fp16")
    require_range("--max-batch", max_batch, 1, _runtime.MAX_REQUESTS)
    if max_context is not None:
        require_range("--max-context", max_context, 1, MAX_CONTEXT)
    if prefill_rows is not None:
        require_range("--prefill-rows", prefill_rows, _runtime.PANEL_ROWS, _runtime.MAX_PREFILL_TOKENS)
    if tp not in RANK_COUNTS:
        raise InputError(f"--tp must be 1, 2, 4 or 8, not {tp}")
    draft_source = None if draft is None else os.fspath(draft)
    branches = branches_of(draft_source, draft_tokens, draft_tree)
    require_choice("--draft-quantize", draft_quantize, get_args(Quantize))
    if draft_quantize and draft_source in (None, "lookup"):
        raise InputError("--draft-quantize needs a --draft that has weights")
    asked = {"workers": workers, "weights": weights, "hand_over": hand_over}
    choices = (read_choices(tuning_file) if tuning_file and tuning != "none" else Choices()).changed(**asked)
    if tp > 1 and (dtype == "fp32" or launch not in (None, "aot")):
        raise InputError("--tp needs --dtype bf16 or fp16, and --launch aot")
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", name):
        raise InputError(f"--name may have letters, digits, '_', '.' and '-', and '{name}' has more")
    target, library = choose_target(arch, choices.workers), f"lib{name}.so"
    if launch not in (None, "aot") and not target.design.allows_jit:
        raise InputError(f"--launch {launch} needs sm_90a, sm_100a or sm_103a; on {target.design.name}, leave it out")
    # What would fail at the end fails now.
    folder.require_writable(output, ["graph.bin", "weights.safetensors", library])
    if build:
        toolchain.find_compiler(target.arch)
    if build and nvshmem.needs_nvshmem(target.arch, tp):
        nvshmem.find_nvshmem()
    draft_options = drafter_files = None
    if draft_source:
        draft_options = DraftOptions(draft_source, branches, random_weights, None if draft_quantize else quantize)
        drafter_files = find_drafter(os.fspath(model), draft_options)
    if arch == "auto" and is_emulated(target.arch):
        log.warning("there is no supported GPU, so the model will run on the CPU emulator, which is very slow")

    imported = import_model(os.fspath(model), max_context, dims, shapes, random_weights, dtype, quantize)
    if tp > 1 and not imported.graph.is_decoder:
        raise UnsupportedError("--tp splits decoders, and this model is not one")
    if not dtype:
        _note_rounding(imported.graph)
    dtype = imported.graph.dtype
    launch = launch or "aot"  # This measures fastest for every bucket; see docs/performance.md.
    key = tuning_key(imported.graph, target.arch, dtype, launch) if imported.graph.is_decoder and tp == 1 else None
    if key and tuning is None:
        choices = saved_choices(key, max_batch, target.arch).changed(**asked)
        target = choose_target(arch, choices.workers)
    graph, drafter = imported.graph, None
    if draft_options:
        graph, drafter = import_drafter(drafter_files, imported, draft_options)
        drafter = round_drafter(drafter, draft_quantize) if draft_quantize else drafter
    with EarlyBuild(library) as early_build:
        if imported.graph.is_general:
            plan = make_general_plan(
                imported.graphs, target, dtype, dump, launch=launch, choices=choices, random_weights=random_weights
            )
        else:
            rows = prefill_rows or target.prefill_rows
            plan = make_plan(
                graph,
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
                drafter=drafter,
                on_kernels=early_build.start if build else lambda _: None,
            )
        emit(
            plan,
            output,
            library=library,
            build=build,
            random_weights=random_weights,
            dims={name: list(dict.fromkeys(sizes[name] for sizes in imported.sizes)) for name in imported.sizes[0]},
            stop_tokens=imported.stop_tokens,
            tokenizer_files=imported.tokenizer_files,
            notes=imported.notes,
            facts={"launch": launch, "tuning_key": None if drafter else key, "quantize": quantize},
            early_build=early_build,
        )
    if imported.rounding:
        log.warning("%s", imported.rounding.report())
    return output


@public
def build(output: PathLike) -> Path:
    """Builds the library of a folder that was compiled with `build=False`, or on another kind of machine."""
    output = as_path("output", output)
    manifest = folder.read_manifest(output)
    folder.require_writable(output, [manifest["library"]])
    toolchain.build_library(output, manifest["arch"], manifest["library"], manifest["ranks"])
    folder.add_file(output, manifest["library"])
    return output


@public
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
    from mpkc.tools import verify as verification

    as_path("model", model)
    return verification.verify(
        as_path("output", output),
        model,
        {name: as_array(f"inputs[{name}]", value) for name, value in as_named("inputs", inputs).items()},
        None if tolerance is None else as_number("tolerance", tolerance),
        as_integer("seed", seed, 64),
        require_range("device", device, 0, 2**31 - 1),
    )


@public
def tune(
    output: PathLike,
    *,
    batch: int = 1,
    context: int | None = None,
    append: int | None = None,
    vary: Sequence[str] = (),
    device: int = 0,
) -> "Tuned":
    """Searches for a compiled decoder's fastest kernel on this GPU, and saves the choices for `compile` to reuse."""
    from mpkc.tools import tune as tuning

    return tuning.tune(
        as_path("output", output),
        as_integer("batch", batch),
        None if context is None else as_integer("context", context),
        None if append is None else require_range("append", append, 1, MAX_CONTEXT),
        [as_text("each of vary", choice) for choice in as_iterator("vary", vary, "names")],
        require_range("device", device, 0, 2**31 - 1),
    )


def _sizes(dimension: str, given: Any) -> list[int]:
    name = f"dims[{dimension!r}]"
    sizes = as_iterator(name, given, "sizes") if isinstance(given, Iterable) else [given]
    return [as_integer(name, size, 64) for size in sizes]


def _note_rounding(graph: "Graph") -> None:
    matrices = (constant for constant in graph.constants() if constant.kind in ("matrix", "rows"))
    if graph.dtype == "bf16" and any(matrix.pieces[0].weight.dtype == "float32" for matrix in matrices):
        log.warning(
            "the model is float32, and is compiled as bf16: its matmuls round their operands, as under autocast. "
            "--dtype fp16 keeps more digits, and fp32 all"
        )

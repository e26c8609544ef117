"""Turns a plan into an output folder."""

import hashlib
import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from mpkc import _runtime
from mpkc.artifact import folder
from mpkc.codegen import blob, source, toolchain
from mpkc.codegen.early_build import EarlyBuild
from mpkc.codegen.graph_file import write_graph
from mpkc.codegen.report import write_report
from mpkc.codegen.weights import reuse_weights, write_weights
from mpkc.ir.plan import Plan
from mpkc.ops.experts import ExpertUp
from mpkc.support.collector import rare_collections

log = logging.getLogger("mpkc")


@rare_collections()
def emit(
    plan: Plan,
    output: Path,
    *,
    library: str,
    build: bool = True,
    random_weights: bool = False,
    dims: Mapping[str, Sequence[int]] | None = None,
    stop_tokens: Sequence[int] = (),
    tokenizer_files: Sequence[Path] = (),
    weights_from: Path | None = None,
    notes: Sequence[str] = (),
    facts: Mapping[str, object] | None = None,
    early_build: EarlyBuild | None = None,
) -> None:
    """`notes` go into the report, and `facts` into the manifest."""
    arch, ranks = plan.target.arch, plan.graph.ranks
    with folder.staging(output) as scratch:
        graphs = [bucket.graph for bucket in plan.buckets]
        log.info("writing the weights")
        path = scratch / "weights.safetensors"
        placements = (
            reuse_weights(path, graphs, weights_from)
            if weights_from
            else write_weights(path, graphs, plan.dtype, random_weights)
        )
        if plan.source:
            write_graph(scratch, plan.source)
        variants = source.Variants(plan.kernels)
        source.write_source(scratch, plan.kernels, variants, toolchain.one_command(arch, library, ranks))
        sections = blob.encode_sections(plan, variants, placements, stop_tokens)

        # The sections hold each weight's checksum, so this covers the weights too.
        digest = hashlib.sha256(blob.assemble(sections, ""))
        for name in folder.files_in(scratch / "src"):
            digest.update((scratch / "src" / name).read_bytes())
        build_id = digest.hexdigest()[:32]
        (scratch / "graph.bin").write_bytes(blob.assemble(sections, build_id))
        layout = _runtime.layout_checksum(str(scratch / "graph.bin"))
        source.write_identity(scratch, plan.graph, library, build_id, layout)
        write_report(scratch, plan, build_id, notes)

        for path in tokenizer_files:
            # In the model's own folder it stays the user's file.
            if not path.parent.samefile(output) or path.name in folder.own_files(output):
                shutil.copyfile(path, scratch / path.name)
        if build:
            log.info("building %s for %s", library, arch)
            if early_build:
                early_build.wait()
            toolchain.build_library(scratch, arch, library, ranks)
        manifest = {
            "generator": "mpkc",
            "mpkc_version": version("mpkc"),
            "format_version": _runtime.FORMAT_VERSION,
            "build_id": build_id,
            "library": library,
            "arch": arch,
            "dtype": plan.dtype,
            "random_weights": random_weights,
            "ranks": ranks,
            "choices": asdict(plan.choices),
            **(facts or {}),
            "drafter": plan.drafting and {"method": plan.drafting.method, "branches": plan.drafting.branches},
            "dims": dims or {},
            "experts": [up.router.experts for up in graphs[0].operators if isinstance(up, ExpertUp)],
            "weights": {weight.stored_name: weight.shape for weight in placements},
        }
        folder.publish(scratch, output, manifest)

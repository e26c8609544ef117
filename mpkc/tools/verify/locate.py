"""Finds where a compiled model diverges from its graph: in a pass, or in one operator of the kernel."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mpkc import _runtime
from mpkc.artifact.folder import read_manifest
from mpkc.artifact.summary import summarise, texts_at
from mpkc.codegen import blob
from mpkc.codegen.source import EMPTY_VARIANT
from mpkc.codegen.weights import STORED_TYPES
from mpkc.errors import NotFiniteError
from mpkc.frontend import Imported
from mpkc.ir.choices import Choices
from mpkc.ir.graph import Graph
from mpkc.ir.operator import Operator
from mpkc.ir.plan import StepConfig
from mpkc.ir.tgraph import TGraph
from mpkc.ir.values import Activation, Constant, row_stride
from mpkc.ops.experts import ExpertUp
from mpkc.ops.linear import Linear
from mpkc.ops.tokens import TOKENS_PORT, Publish
from mpkc.passes.graph.select_kernels import select_kernels
from mpkc.pipeline import Options, rewrite, tuned_passes_for
from mpkc.runtime.loading import load
from mpkc.runtime.model import Model
from mpkc.support.arrays import Array, ceil_div
from mpkc.target import Target
from mpkc.tools.verify.compare import Run, distance

# One operator may add this much to the error of its inputs.
OWN_ERRORS = {"bf16": 0.03, "fp16": 0.005, "fp32": 2e-4}


def locate(folder: Path, imported: Imported, run: Run, got: dict[str, Array], tolerance: float, device: int) -> str:
    summary = summarise(folder / "graph.bin")
    graph, dtype = imported.graphs[run.graph], summary["dtype"]
    feeds = {TOKENS_PORT: run.feeds[TOKENS_PORT][0]} if graph.is_decoder else run.feeds
    stages: dict[str, Graph] = {}

    def keep(name: str, stage: Graph | TGraph) -> None:
        stages.update({name: stage} if isinstance(stage, Graph) else {})

    def agrees(stage: Graph) -> bool:
        results = stage.evaluate(feeds)
        return all(distance(results[name], want)[0] <= tolerance for name, want in run.want.items())

    graph = rewrite(graph, keep)
    if not agrees(graph):
        name = next(name for name, stage in stages.items() if not agrees(stage))
        return f"in the compiler, whose operators have another meaning after its step '{name}'"
    if summary["ranks"] > 1:
        return "in the split, the kernel or its weights; verify a build without --tp to learn at which operator"

    number, manifest = run.graph, read_manifest(folder)
    if manifest.get("drafter"):
        return "in the kernel or its weights; verify a build without --draft to learn at which operator"
    target, choices = Target(manifest["arch"], summary["workers"]), Choices(**manifest["choices"])
    options = Options(target, manifest["launch"], choices=choices)
    graph = rewrite(graph, passes=tuned_passes_for(graph), options=options)
    if graph.is_decoder and not run.token_by_token:
        feeds = {TOKENS_PORT: feeds[TOKENS_PORT][: _runtime.PANEL_ROWS]}
        number = next(i for i, bucket in enumerate(summary["graphs"]) if bucket["rows"] >= len(feeds[TOKENS_PORT]))
    probe = _Probe(folder, number, dtype)
    if graph.is_decoder and any(kind.startswith("prefill_") for kind in probe.kinds):
        graph = select_kernels(graph, StepConfig(probe.rows, "prefill"), options.chooser)
    if probe.kinds != [operator.kind for operator in graph.operators]:
        return "in their operators: it was compiled from another graph, or by another release"
    actual = probe.values(graph, feeds, device)
    return _first_fault(graph, feeds, actual, got, OWN_ERRORS[dtype], tolerance)


def _first_fault(
    graph: Graph,
    feeds: dict[str, Array],
    actual: dict[Activation, Array],
    got: dict[str, Array],
    operator_error: float,
    tolerance: float,
) -> str:
    ideal, drift = graph.values(feeds), None
    ports = [port.name for port in graph.ports if port.is_output]
    unread: list[Operator] = []  # These have no result that can be read back, so they are checked with the next.
    for place, operator in enumerate(graph.operators, 1):
        output, where = (
            operator.output,
            f"at operator {place} of {len(graph.operators)}, the {operator.kind} of {operator.name}",
        )
        if output.port or (graph.is_decoder and _gives_logits(operator)):
            result = got[output.port.name if output.port else ports[0]].reshape(-1)[: ideal[output].size]
            actual[output] = result.reshape(ideal[output].shape)
        # The reference is evaluated on the operator's actual inputs.
        expected = operator.evaluate(ideal | actual, feeds)
        if output not in actual:
            actual[output] = expected
            unread.append(operator)
            continue
        error = distance(actual[output], expected)[0]
        if error > operator_error:
            how = "is not finite, so try a --dtype of more range" if np.isinf(error) else f"is off by {error:.2g}"
            return f"{where}: given its inputs, its result {how}{_weights_of([*unread, operator])}"
        unread = []
        if not drift and distance(actual[output], ideal[output])[0] > tolerance:
            drift = where
    has_moe = any(isinstance(operator, ExpertUp) for operator in graph.operators)
    cause = "their rounding adds up" + (", or tips a router's choice between close experts" if has_moe else "")
    return f"{drift or 'only in the outputs'}: each operator is right, but {cause}; try a finer --dtype"


def _gives_logits(operator: Operator) -> bool:
    return isinstance(operator, Publish) or (isinstance(operator, Linear) and operator.argmax)


def _weights_of(operators: Sequence[Operator]) -> str:
    constants = (operand for operator in operators for operand in operator.operands() if isinstance(operand, Constant))
    names = list(dict.fromkeys(piece.weight.name for constant in constants for piece in constant.pieces))
    return f"; it reads {', '.join(names)}" if names else ""


def _panel_offsets(row: Array, column: Array, width: int) -> Array:
    """abi/layout.h must agree."""
    height, panel_width = _runtime.PANEL_ROWS, _runtime.PANEL_COLUMNS
    panel = row // height * ceil_div(width, panel_width) + column // panel_width
    return np.asarray((panel * height + row % height) * panel_width + (column % panel_width ^ row % 8 * 8))


class _Probe:
    """Runs the artifact's own library, tasks and weights, with a buffer for each operator of one graph."""

    def __init__(self, folder: Path, number: int, dtype: str) -> None:
        self.folder, self.dtype, self.sections = folder, dtype, _runtime.read_blob(str(folder / "graph.bin"))
        graphs = self.sections["graphs"]
        first, self.rows = int(graphs["task_count"][:number].sum()), int(graphs["rows"][number])
        used = np.unique(self.sections["tasks"]["operator_index"][first : first + graphs["task_count"][number]])
        kinds = dict(zip(used.tolist(), texts_at(self.sections, self.sections["operators"]["kind"][used]), strict=True))
        self.records = [index for index, kind in kinds.items() if kind not in ("empty", "rearm")]
        # Polled values must outlast their step. Each launch rearms them too.
        self.sections["operators"]["variant"][[index for index, kind in kinds.items() if kind == "rearm"]] = (
            EMPTY_VARIANT
        )
        self.kinds = [kinds[index] for index in self.records]

    def values(self, graph: Graph, feeds: dict[str, Array], device: int) -> dict[Activation, Array]:
        buffers = self._separate(graph)
        with tempfile.TemporaryDirectory() as scratch:
            for path in self.folder.iterdir():
                if path.name != "graph.bin":
                    Path(scratch, path.name).symlink_to(path.absolute())
            (header,) = self.sections["header"]
            edited = blob.assemble(self.sections, header["build_id"].decode(), header["version"])
            Path(scratch, "graph.bin").write_bytes(edited)
            with load(scratch, device=device, steps_a_launch=1, edited_graph=True) as compiled:
                parts = self._steps(compiled, graph, feeds, buffers)
        return {value: np.concatenate([part[value] for part in parts]) for value in buffers}

    def _separate(self, graph: Graph) -> dict[Activation, int]:
        table, records = self.sections["buffers"], self.sections["operators"]["operands"]
        buffers: dict[Activation, int] = {}
        copied: list[int] = []
        for operator, record in zip(graph.operators, self.records, strict=True):
            is_readable = operator.output.layout in ("row_major", "panels") and not _gives_logits(operator)
            for slot, value in enumerate(operator.operands()):
                if value == operator.output and not operator.output.port and is_readable:
                    buffers[operator.output] = len(table) + len(copied)
                    copied.append(records[record, slot])
                if isinstance(value, Activation) and value in buffers:
                    records[record, slot] = buffers[value]
        self.sections["buffers"] = np.concatenate([table, table[copied]])
        if not graph.is_general:
            # Buffers are shared with larger graphs, which no longer use these.
            sizes = [value.size_in_bytes(self.rows) for value in buffers]
            self.sections["buffers"]["bytes"][len(table) :] = sizes
        return buffers

    def _steps(
        self, compiled: Model, graph: Graph, feeds: dict[str, Array], buffers: dict[Activation, int]
    ) -> Sequence[dict[Activation, Array]]:
        def read(rows: int) -> dict[Activation, Array]:
            return {value: self._read(compiled, value, buffer, rows) for value, buffer in buffers.items()}

        if graph.is_general:
            compiled.run({name: value.copy() for name, value in feeds.items()})
            return [read(0)]
        parts = []
        if graph.is_decoder:
            tokens, sequence = feeds[TOKENS_PORT].tolist(), compiled.sequence()
            for first in range(0, len(tokens), self.rows):
                chunk = tokens[first : first + self.rows]
                try:
                    sequence.logits(chunk)
                except NotFiniteError:
                    sequence.append(chunk)
                parts.append(read(len(chunk)))
            return parts
        rows = {port.name: feeds[port.name].reshape(-1, *port.row_shape) for port in graph.ports if not port.is_output}
        for row in zip(*rows.values(), strict=True):
            compiled.run(dict(zip(rows, row, strict=True)))
            parts.append(read(1))
        return parts

    def _read(self, compiled: Model, value: Activation, buffer: int, rows: int) -> Array:
        element = self.dtype if value.element == "model" else value.element
        data = np.empty(int(self.sections["buffers"]["bytes"][buffer]), np.uint8)
        compiled._handle.read_buffer(buffer, data)
        row, column = np.ix_(range(value.rows or rows), range(value.width))
        places = row * row_stride(value.width) + column
        if value.layout == "panels":
            places = _panel_offsets(row, column, value.width)
        found: Array = data.view(STORED_TYPES.get(element, element))[places]
        return found.astype(float) if value.kind == "float" else found

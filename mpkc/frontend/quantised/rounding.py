"""For --quantize and --draft-quantize, rounds a model's matrices to the nearest codes, and measures the error."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

from mpkc._runtime import UNIT_COLUMNS
from mpkc.errors import InputError, UnsupportedError
from mpkc.ir.drafting import DRAFTER_MODEL, Drafter
from mpkc.ir.graph import Graph
from mpkc.ir.quantisation import Codes, Quantisation, Quantize, pack_nibbles, row_chunks
from mpkc.ir.rewrite import map_pieces
from mpkc.ir.values import Activation, Constant, Piece, QuantisedRows, Stack, Transposed, Weight
from mpkc.ops.experts import ExpertLinear
from mpkc.ops.linear import GROUP_ROWS, Linear
from mpkc.support.arrays import Array

# bfloat16 scales have the range of float32, and leave room for a zero point in the kernel's word.
QUANTISATIONS = {
    "fp8": Quantisation(Codes.FP8, UNIT_COLUMNS),
    "int4": Quantisation(Codes.INT4, UNIT_COLUMNS, "bfloat16", has_zeros=True),
}
MAX_FP8, MAX_INT4 = 448, 15


@dataclass
class Rounding:
    """A matrix is rounded each time that it is read, so only a chunk of it is in memory."""

    name: Quantize
    substitutes: dict[Weight, Weight] = field(default_factory=dict)
    # Each matrix that has been read has the sums of its squared errors and of its squared weights here.
    _squares: dict[str, tuple[float, float]] = field(default_factory=dict)

    @staticmethod
    def of(name: Quantize, graphs: Sequence[Graph]) -> "Rounding":
        if any(weight.quantisation for graph in graphs for weight in graph.weights()):
            raise InputError("the model is quantised already, so leave out --quantize")
        rounding = Rounding(name)
        for weight, is_transposed in _layer_weights(graphs).items():
            rounding.substitutes[weight] = rounding.rounded(weight, is_transposed)
        if not rounding.substitutes:
            raise InputError("the model has no linear layer that --quantize could round")
        return rounding

    def substitute(self, piece: Piece) -> Piece:
        return replace(piece, weight=self.substitutes.get(piece.weight, piece.weight))

    def report(self) -> str:
        """Gives the relative L2 error of the weights that have been read, or else that of a sample like random ones."""
        start = f"--quantize {self.name} rounded {len(self.substitutes)} matrices"
        if not self._squares:
            sample = np.random.default_rng(0).standard_normal((256, 4096), np.float32)
            error = np.sqrt(self._round(sample)[1] / np.square(sample).sum())
            return f"{start}; they are random, and a sample of such weights has an error of {error:.2%}"
        errors = {name: np.sqrt(error / (size or 1)) for name, (error, size) in self._squares.items()}
        total, worst = np.sum(list(self._squares.values()), 0), max(errors, key=errors.__getitem__)
        overall = np.sqrt(total[0] / (total[1] or 1))
        return f"{start}, with a relative error of {overall:.2%}; the largest is {errors[worst]:.2%}, in '{worst}'"

    def rounded(self, weight: Weight, is_transposed: bool) -> Weight:
        def chunks() -> Iterator[Array]:
            errors = squares = 0.0
            for matrix in _matrices(weight, is_transposed):
                for chunk in row_chunks(*matrix.shape):
                    values = matrix[chunk].astype(np.float32, order="C")
                    if not np.isfinite(size := np.einsum("ij,ij", values, values, dtype=np.float64)):
                        raise UnsupportedError(f"--quantize can't round '{weight.name}', which is not finite")
                    rows, error = self._round(values)
                    errors, squares = errors + error, squares + size
                    yield rows
            self._squares[weight.name] = errors, squares

        quantisation = QUANTISATIONS[self.name]
        shape = (*weight.shape[:-2], *weight.shape[:-3:-1]) if is_transposed else weight.shape
        source = QuantisedRows(quantisation, shape, chunks) if weight.source else None
        rounded = replace(weight, shape=shape, source=source, quantisation=quantisation)
        return rounded.transposed() if is_transposed else rounded

    def _round(self, values: Array) -> tuple[Array, float]:
        """Returns the stored rows, and the sum of the squared errors."""
        quantisation, columns = QUANTISATIONS[self.name], values.shape[1]
        runs = np.pad(values, [(0, 0), (0, -columns % UNIT_COLUMNS)]).reshape(len(values), -1, UNIT_COLUMNS)
        rows = np.zeros(len(values), quantisation.row_dtype(columns))
        # Zero is always within a run's range, so it stays exact.
        low, high = runs.min(-1, initial=0), runs.max(-1, initial=0)
        rows["floats"] = (high - low) / MAX_INT4 if quantisation.has_zeros else np.maximum(high, -low) / MAX_FP8
        scales = rows["floats"].astype(np.float32)[..., None]
        divisors = np.where(scales > 0, scales, 1)
        numbers = runs / divisors
        if quantisation.has_zeros:
            zeros = np.clip(np.rint(-low[..., None] / divisors), 0, MAX_INT4)
            nearest = np.clip(np.rint(numbers), -zeros, MAX_INT4 - zeros)
            rows["bytes"] = zeros[..., 0]
            rows["codes"] = pack_nibbles((nearest + zeros).astype(np.uint8).reshape(len(values), -1)[:, :columns])
        else:
            nearest = np.clip(numbers, -MAX_FP8, MAX_FP8).astype(ml_dtypes.float8_e4m3fn)
            rows["codes"] = nearest.view(np.uint8).reshape(len(values), -1)[:, :columns]
        numbers -= nearest.astype(np.float32, copy=False)
        return rows, float(
            (np.einsum("ijk,ijk->ij", numbers, numbers) * np.square(divisors[..., 0], dtype=float)).sum()
        )


def in_stored_order(graph: Graph) -> Graph:
    """A matmul that transposes the transposed view of a quantised weight takes that weight as it is stored."""

    def direct(piece: Piece) -> Piece:
        source = piece.weight.source
        if piece.transposed and isinstance(source, Transposed):
            return replace(piece, weight=source.stored, transposed=False)
        return piece

    has_views = any(isinstance(weight.source, Transposed) for weight in graph.weights())
    return map_pieces(graph, direct) if has_views else graph


def round_drafter(drafter: Drafter, name: Quantize) -> Drafter:
    """Rounds copies of a drafter's matrices, so that it gets its own LM head and the target's stays as it is."""
    assert drafter.follow and drafter.draft
    rounding = Rounding(name)

    def rounded(piece: Piece) -> Piece:
        if piece.weight.quantisation or isinstance(piece.weight.source, Transposed):
            return piece
        if piece.weight not in rounding.substitutes:
            copy = replace(piece.weight, name=f"{piece.weight.name}.{name}", model=DRAFTER_MODEL)
            rounding.substitutes[piece.weight] = rounding.rounded(copy, piece.transposed)
        return rounding.substitute(piece)

    def with_rounded_matrices(graph: Graph) -> Graph:
        routers = {operator.logits for operator in graph.operators if isinstance(operator, ExpertLinear)}
        operators = (
            replace(
                operator,
                matrices=tuple(replace(one, pieces=tuple(map(rounded, one.pieces))) for one in operator.matrices),
            )
            if isinstance(operator, Linear) and operator.output not in routers
            else operator
            for operator in graph.operators
        )
        return in_stored_order(graph.with_operators(operators))

    return replace(drafter, follow=with_rounded_matrices(drafter.follow), draft=with_rounded_matrices(drafter.draft))


def _matrices(weight: Weight, is_transposed: bool) -> Iterator[Array]:
    if isinstance(weight.source, Stack) and not is_transposed:
        yield from (part.read().reshape(part.matrix_shape) for part in weight.source.parts)
    elif is_transposed:
        yield from weight.read().reshape(-1, *weight.shape[-2:]).swapaxes(1, 2)
    else:
        yield weight.read().reshape(weight.matrix_shape)


def _layer_weights(graphs: Sequence[Graph]) -> dict[Weight, bool]:
    """Returns the weights that only layers multiply by, and whether each is stored as [K, N].

    As in published checkpoints, the LM head, the embeddings and the routers keep their 16 bits.
    """
    uses: dict[Weight, set[bool | None]] = {}
    for graph in graphs:
        kept = _heads_and_routers(graph)
        for operator in graph.operators:
            is_layer = isinstance(operator, Linear) and operator.output not in kept
            matrices = operator.matrices if isinstance(operator, Linear) else ()
            others = [value for value in operator.operands() if isinstance(value, Constant) and value.kind != "matrix"]
            tables = [value for value in operator.operands() if isinstance(value, Constant) and not matrices]
            for constant in (*matrices, *others, *tables):
                is_rounded = is_layer and constant.kind == "matrix" and constant.rows >= GROUP_ROWS
                for piece in constant.pieces:
                    uses.setdefault(piece.weight, set()).add(piece.transposed if is_rounded else None)
    return {weight: True in how for weight, how in uses.items() if len(how) == 1 and None not in how}


def _heads_and_routers(graph: Graph) -> set[Activation]:
    """Returns the outputs of the last linears before the logits of the model and of its routers."""
    producers = {value: operator for operator in graph.operators for value in operator.outputs()}
    pending = [operator.logits for operator in graph.operators if isinstance(operator, ExpertLinear)]
    pending += [graph.operators[-1].output] if graph.is_decoder else []
    seen = set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if not isinstance(producers[value], Linear):
                pending += producers[value].inputs()
    return seen

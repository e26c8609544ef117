"""Evaluates a program's primitives in NumPy, with nothing recognised, fused or rounded."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from mpkc.frontend.node import Node, Shape, upstream
from mpkc.frontend.program import Program
from mpkc.frontend.recognise.affine import before_layout
from mpkc.frontend.recognise.decoder import logits_among, run_trace
from mpkc.frontend.recognise.heads import Window
from mpkc.frontend.recognise.signature import Signature
from mpkc.frontend.tracer import Tracer
from mpkc.ir.values import Array


def evaluate(t: Tracer, wanted: Sequence[Node], given: Mapping[Node, Array]) -> list[Array]:
    """A value is dropped after its last use, so that the weights needn't fit in memory together."""
    nodes = upstream(wanted, lambda node: node not in given and node not in t.known)
    uses = Counter(
        [*wanted, *(value for node in nodes if node not in given and node not in t.known for value in node.inputs)]
    )
    values: dict[Node, Array] = {}
    for node in nodes:
        if node in given or node in t.known:
            values[node] = np.asarray(given[node] if node in given else t.known[node], t.types[node.kind])
            continue
        values[node] = t.evaluate(node, [values[value] for value in node.inputs])
        uses.subtract(node.inputs)
        for value in set(node.inputs):
            if not uses[value]:
                del values[value]
    return [np.broadcast_to(values[node], node.shape) for node in wanted]


def program_outputs(program: Program, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """With the inputs that it changes."""
    t = Tracer()
    inputs = [t.input(spec.name, feeds[spec.name].shape, spec.kind) for spec in program.inputs]
    results = dict(zip(program.output_names, program.trace(t, inputs), strict=True))
    results |= {name: change.after for name, change in t.changes.items()}
    return dict(
        zip(results, evaluate(t, list(results.values()), {node: feeds[node.detail] for node in inputs}), strict=True)
    )


def decoder_logits(signature: Signature, tokens: Array) -> Array:
    """[tokens, vocabulary], masked where the model gives none. A model of fixed length is called several times."""
    batch, new = signature.tokens.shape[0], signature.length or len(tokens)
    caches: dict[Hashable, Array] = {}
    calls = range(0, len(tokens), new)
    parts = []
    for past in calls:
        window = Window(batch if isinstance(batch, int) else 1, past, new)
        t, inputs, outputs = run_trace(signature, window)
        logits, results = logits_among(outputs, window), [*outputs, *(change.after for change in t.changes.values())]
        holders = {before_layout(put.inputs[0]): node for node in results if (put := before_layout(node)).op == "put"}
        given = {node: np.zeros(node.shape) for node in inputs if node.op == "input"}
        given |= {node: caches[node.detail] for node in holders if node.detail in caches}
        given[inputs[signature.program.inputs.index(signature.tokens)]] = np.tile(
            np.resize(tokens[past:], new), (window.batch, 1)
        )
        values, *states = evaluate(t, [logits, *holders.values()], given)
        caches = {node.detail: state for node, state in zip(holders, states, strict=True)}
        rows = values[0].reshape(-1, logits.shape[-1])
        parts.append(np.pad(rows, [(new - len(rows), 0), (0, 0)]))
    skipped = np.tile(np.arange(new) < new - len(rows), len(calls))[:, None].repeat(rows.shape[1], 1)
    return np.ma.MaskedArray(np.concatenate(parts), skipped)[: len(tokens)]


def example_inputs(program: Program, shapes: Mapping[str, Shape], rng: np.random.Generator) -> dict[str, Array]:
    """An integer that indexes a table may be any of its rows. Others are mostly one, as a mask is."""
    t = Tracer()
    inputs = [t.input(spec.name, shapes[spec.name], spec.kind) for spec in program.inputs]
    lookups = [node for node in upstream(program.trace(t, inputs)) if node.op == "take"]
    feeds = {}
    for node in inputs:
        sizes = [own.inputs[0].shape[own.detail] for own in lookups if before_layout(own.inputs[1]) is node]
        values = rng.integers(min(sizes), size=node.shape) if sizes else rng.random(node.shape) < 0.8
        feeds[node.detail] = np.asarray(
            rng.standard_normal(node.shape) if node.kind == "float" else values, t.types[node.kind]
        )
    return feeds

"""Makes buffers of the nodes that depend on no input. One that is a stored tensor keeps that tensor's name."""

import numpy as np

from mpkc.frontend.patterns.affine import follow_layout, mesh, same
from mpkc.frontend.trace.node import Depends, Node, before_layout, without_reshape
from mpkc.frontend.trace.tracer import Tracer
from mpkc.ir.values import Constant, Weight


def vector_of(t: Tracer, node: Node) -> Constant:
    stored = without_reshape(node)
    if stored.op == "stored" and stored.shape[-1:] == (stored.size,):
        return Constant.of("vector", stored.detail)
    return Constant.of("vector", Weight.derive("vector", t.dense(node).reshape(-1)))


def stored_matrix(node: Node, transposed: bool) -> Constant | None:
    """Returns the stored matrix that the node views, as [N, K]. `transposed` says that the node is [K, N]."""
    shape, everywhere = node.shape[-2:], mesh(*node.shape)
    if (stored := before_layout(node)).op == "stored" and stored.shape in (shape, shape[::-1]):
        _, at = follow_layout(node, everywhere)
        for step in (1, -1):
            if stored.shape == shape[::step] and same(at[::step], everywhere[-2:]):
                return Constant.of("matrix", stored.detail, transposed == (step == 1))
    return None


def is_one_matrix(t: Tracer, node: Node) -> bool:
    if node.depends is not Depends.NOTHING:
        return False
    return node.rank == 2 or bool(stored_matrix(node, False)) or np.prod(t.compact(node).shape[:-2]) == 1


def matrix_of(t: Tracer, node: Node, transposed: bool) -> Constant:
    if found := stored_matrix(node, transposed):
        return found
    if not is_one_matrix(t, node):
        raise node.refuse("a weight must be one matrix, which is the same at every position")
    return Constant.of("matrix", Weight.derive("matrix", t.dense(node)[(0,) * (node.rank - 2)]), transposed)

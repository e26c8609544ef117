"""Gives a finished Graph the kernels that a bucket's StepConfig names, on the same weights and KV caches."""

from collections.abc import Iterator
from dataclasses import replace

from mpkc.errors import InternalError
from mpkc.ir.formula import substitute
from mpkc.ir.graph import Graph
from mpkc.ir.operator import Operator
from mpkc.ir.plan import StepConfig
from mpkc.ir.values import Activation
from mpkc.ops.all_reduce import Put, RankSum
from mpkc.ops.attention import Attention
from mpkc.ops.elementwise import Elementwise
from mpkc.ops.experts import ExpertLinear, ExpertUp, WideExpertDown, WideExpertUp
from mpkc.ops.generated import ExpressionOperator
from mpkc.ops.linear import Linear
from mpkc.ops.norm import InputNorm, Norm
from mpkc.ops.routing import Route
from mpkc.ops.tokens import Embed, Publish, Sample
from mpkc.ops.wide import Append, Gather, Wide, WideAttention, WideElementwise, WideEmbed, WideLinear, WideNorm
from mpkc.passes.graph.poll_inputs import poll_inputs

ROW_FORMS: dict[type[Operator], type[Wide]] = {Embed: WideEmbed, Norm: WideNorm, Elementwise: WideElementwise}

Normalised = dict[tuple[Activation, InputNorm], Activation]


def select_kernels(graph: Graph, config: StepConfig) -> Graph:
    if config.kernels == "prefill":
        graph = _with_prefill_kernels(graph)
    return poll_inputs(graph) if config.sync == "polling" else graph


def _with_prefill_kernels(graph: Graph) -> Graph:
    operators: list[Operator] = []
    normalised: Normalised = {}
    for operator in graph.operators:
        if isinstance(operator, ExpertLinear):
            route = Route.of(operator.name, operator.logits, operator.router, wide=True)
            if isinstance(operator, ExpertUp):
                *norm, up = _linear(replace(operator, logits=route.output, ahead=None), normalised, WideExpertUp)
                operators += [*norm, route, up]
            else:
                operators.append(WideExpertDown.of(operator, logits=route.output))
        elif isinstance(operator, Linear):
            operators += _linear(operator, normalised)
        elif isinstance(operator, Put):
            operators.append(_put(operator))
        elif isinstance(operator, RankSum):
            operators.append(replace(operator, put=_put(operator.put)))
        elif isinstance(operator, Attention):
            width = operator.kv_heads * operator.group * operator.padded_dim
            queries = Activation(f"{operator.output.name}.queries", width)
            operators += [Append(operator.name, queries, operator), WideAttention.of(operator, queries=queries)]
        elif isinstance(operator, ExpressionOperator | Publish):
            operators.append(replace(operator, wide=True))
        elif type(operator) in ROW_FORMS:
            operators.append(ROW_FORMS[type(operator)].of(operator))
        elif isinstance(operator, Sample):  # It reads the head's candidates in either layout.
            operators.append(operator)
        else:
            raise InternalError(f"{operator.kind} '{operator.name}' has no kernel for prefill steps")
    return graph.with_operators(operators)


def _put(put: Put) -> Put:
    """A put has the tiles of a linear, also after MoE layers, whose tasks have none of their own."""
    matmul = put.matmul
    return replace(put, matmul=WideLinear(matmul.name, matmul.output, matmul.formula, matmul.input, matmul.matrices))


def _linear(linear: Linear, normalised: Normalised, form: type[Wide] = WideLinear) -> Iterator[Operator]:
    # With many tokens, recomputing the norm in each task would cost more than the sync that it saves.
    if norm := linear.norm:
        source = linear.input
        if (source, norm) not in normalised:
            normalised[source, norm] = output = Activation(f"{linear.output.name}.input", source.width)
            yield WideNorm(linear.name, output, norm.formula, source, norm.epsilon, bool(norm.bias))
        linear = replace(linear, input=normalised[source, norm], norm=None)
    if linear.argmax:
        gathered = {value: Activation(f"{value.name}.gathered", value.width) for value in linear.inputs()}
        yield from (Gather(linear.name, output, value) for value, output in gathered.items())
        linear = replace(
            linear, input=gathered[linear.input], formula=substitute(linear.formula, dict(gathered.items()))
        )
    yield form.of(linear)
